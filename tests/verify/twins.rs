//! Wrong outputs that the rewriter does not make, and that no damage to a right one would give.
//!
//! A harmless program is rewritten. Its twin differs in a few bytes that stay where they are, and for the twin the
//! same rewrite is wrong. With those bytes put into the output, the verifier must reject it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol};

use crate::listing::Listing;
use crate::support::{self, ARCHES, HOTLINK, Host, PROJECT, Run};

const WITH_RELOCATIONS: &str = "twins.S";
const WITHOUT_RELOCATIONS: &str = "copied.S";
const PASSES: &str = "--shuffle=1 --skip=^fixed_ --inline-small-functions --keep-nops=false";

const TAGGED_NOP: [u8; 7] = [0x0f, 0x1f, 0x80, 0x34, 0x12, 0, 0];

struct Twins {
    name: &'static str,
    arch: &'static str,
    source: &'static str,
    folder: PathBuf,
    harmless: Vec<u8>,
    output: Vec<u8>,
}

impl Twins {
    fn new(name: &'static str, arch: &'static str, source: &'static str, options: &str) -> Result<Twins> {
        let folder = support::fresh_folder(&format!("verify/twins-{name}-{arch}"))?;
        let mut twins = Twins { name, arch, source, folder, harmless: Vec::new(), output: Vec::new() };
        twins.harmless = twins.link("HARMLESS")?;
        twins.hotlink(&format!("rewrite HARMLESS -o output --verify {options}")).finish()?;
        twins.output = fs::read(twins.folder.join("output"))?;
        Ok(twins)
    }

    fn hotlink(&self, words: &str) -> std::process::Command {
        let mut hotlink = support::command(HOTLINK);
        hotlink.current_dir(&self.folder).args(words.split(' '));
        hotlink
    }

    fn link(&self, variant: &str) -> Result<Vec<u8>> {
        let mut cc = support::compiler("clang", self.arch, false);
        cc.current_dir(&self.folder).args(Host::Lld.plain()).args(["-nostdlib", "-static", "-o", variant]);
        // The spare build ID makes room for more program headers.
        cc.arg(format!("-Wl,--no-relax,--eh-frame-hdr,--build-id=0x{}", "00".repeat(400)));
        cc.args((self.source != WITHOUT_RELOCATIONS).then_some("-Wl,-q"));
        cc.arg(format!("-DTEST_{}", self.name));
        cc.args(variant.split(',').map(|definition| format!("-D{definition}")))
            .arg(format!("{PROJECT}/tests/verify/{}", self.source))
            .finish()?;
        Ok(fs::read(self.folder.join(variant))?)
    }

    fn address_of(&self, name: &str) -> Result<u64> {
        Ok(object::File::parse(&*self.harmless)?.symbol_by_name(name).context(name.to_owned())?.address())
    }

    fn output_at(&mut self, address: u64) -> Result<&mut [u8]> {
        let offset = Listing::new(self.arch, &self.output)?.offset(address);
        Ok(&mut self.output[offset..])
    }

    fn verify(&self, variant: &str, output: &[u8]) -> Result<std::process::Command> {
        fs::write(self.folder.join("output"), output)?;
        Ok(self.hotlink(&format!("verify {variant} output")))
    }

    /// Puts what the twin changes into the output, but for words that the rewrite has changed too.
    fn expect_rejection(&self, variant: &str, cause: &str) -> Result<()> {
        let twin = self.link(variant)?;
        let (listing, mut output) = (Listing::new(self.arch, &self.output)?, self.output.clone());
        let (harmless, harmful) = (object::File::parse(&*self.harmless)?, object::File::parse(&*twin)?);
        let stays = |name: &str| !name.starts_with(".eh_frame");
        for section in
            harmful.sections().filter(|section| section.address() != 0 && section.name().is_ok_and(stays))
        {
            let before =
                harmless.section_by_name(section.name()?).context("the twins have the same sections")?;
            ensure!(
                (before.address(), before.size()) == (section.address(), section.size()),
                "{variant} moves a section"
            );
            let words = before.data()?.chunks(4).zip(section.data()?.chunks(4));
            for (address, (old, new)) in
                (section.address()..).step_by(4).zip(words).filter(|(_, (old, new))| old != new)
            {
                let word = &mut output[listing.offset(address)..][..old.len()];
                if word == old {
                    word.copy_from_slice(new);
                }
            }
        }
        let message =
            self.verify(variant, &output)?.fail().with_context(|| format!("{variant} on {}", self.arch))?;
        ensure!(message.contains(cause), "{variant} on {}: {message}", self.arch);
        Ok(())
    }
}

#[test]
fn code_that_the_program_looks_at() -> Result<()> {
    for arch in ARCHES {
        let mut twins = Twins::new("looks", arch, WITH_RELOCATIONS, PASSES)?;
        if let Some(operand) = memchr::memmem::find(&twins.output, &TAGGED_NOP) {
            twins.output[operand + 3..][..4].fill(0);
            twins.verify("HARMLESS", &twins.output)?.finish()?;
        }
        for variant in ["COMPUTES_LEAF", "LOADS_LEAF"] {
            twins.expect_rejection(variant, "inlined although its address is taken")?;
        }
        let readers = ["READS_CODE", "READS_TAG", "HANDS_ON_RETURN_ADDRESS"];
        for variant in &readers[..if arch == "x86_64" { 3 } else { 1 }] {
            twins.expect_rejection(variant, "may read the bytes after its call")?;
        }
    }
    Ok(())
}

#[test]
fn a_return_address_that_a_table_lists() -> Result<()> {
    for arch in ARCHES {
        let twins = Twins::new("lists", arch, WITH_RELOCATIONS, "--shuffle=1 --skip=^fixed_")?;
        for variant in ["LISTS_DISTANCE", "LISTS_POINTER"] {
            twins.expect_rejection(variant, "no longer returns to the address that is named")?;
        }
    }
    Ok(())
}

#[test]
fn a_linkage_register_that_a_caller_keeps() -> Result<()> {
    // For each instruction of a long jump, where it names its register.
    let aarch64: (_, _, &[&[u32]], &[_]) = ("aarch64", 16, &[&[0], &[0, 5], &[5]], &["keeper"]);
    for (arch, register, fields, callees) in
        [aarch64, ("riscv64", 6, &[&[7], &[15]], &["keeper", "outlined"])]
    {
        let mut twins = Twins::new("keeps", arch, WITH_RELOCATIONS, PASSES)?;
        for callee in callees {
            let stub = twins.output_at(twins.address_of(callee)?)?;
            for (word, shifts) in stub.as_chunks_mut().0.iter_mut().zip(fields) {
                let set = |word: u32, shift: &u32| word & !(31 << shift) | register << shift;
                *word = shifts.iter().fold(u32::from_le_bytes(*word), set).to_le_bytes();
            }
        }
        twins.verify("HARMLESS", &twins.output)?.finish()?;
        let variants = ["KEEPS_ACROSS_CALL", "KEEPS_ACROSS_TWO_CALLS", "KEEPS_ACROSS_OUTLINED"];
        for variant in &variants[..=callees.len()] {
            twins.expect_rejection(variant, "a live register is overwritten")?;
        }
    }
    Ok(())
}

#[test]
fn a_way_under_the_jump_to_a_copy() -> Result<()> {
    // On AArch64 that jump is one instruction.
    for arch in ["x86_64", "riscv64"] {
        let twins = Twins::new("covered", arch, WITHOUT_RELOCATIONS, "--shuffle=1 --skip=^jumper$")?;
        for way in ["BRANCH_TARGET", "CASE", "LANDING_PAD"] {
            twins.expect_rejection(&format!("{way}=.Lsecond"), "an instruction under a jump")?;
        }
    }
    Ok(())
}

#[test]
fn a_return_address_that_is_signed_with_the_other_key() -> Result<()> {
    Twins::new("key", "aarch64", WITH_RELOCATIONS, PASSES)?
        .expect_rejection("SECOND_KEY", "the unwind rules differ")
}

#[test]
fn a_way_into_reclaimed_code() -> Result<()> {
    for arch in ARCHES {
        let twins =
            Twins::new("reclaimed", arch, WITH_RELOCATIONS, "--shuffle=1 --skip=^fixed_ --use-old-text")?;
        let entry = twins.address_of("stubless")?;
        let ways = ["RUNS_ON", "ABSOLUTE_SYMBOL", "STORED_WORD", "HIDDEN_CALL"];
        for way in &ways[..if arch == "x86_64" { 4 } else { 3 }] {
            twins.expect_rejection(&format!("{way},STUBLESS={entry}"), "verification failed in stubless")?;
        }
    }
    Ok(())
}
