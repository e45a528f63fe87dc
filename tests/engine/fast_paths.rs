//! Fast paths save instructions, and the verifier sees what could go wrong with them.

use std::fs;

use anyhow::{Context, Result};

use crate::Workshop;
use crate::support::{ARCHES, COMPILERS, HOTLINK, Run, command};

const SOURCE: &str = "fast-paths.c";
const CALLS: u64 = 20_000;

#[test]
fn prologues_and_calls_leave_the_paths_that_call_nothing() -> Result<()> {
    for (arch, compiler) in ARCHES.into_iter().flat_map(|arch| COMPILERS.map(|compiler| (arch, compiler))) {
        let shop = Workshop::new("fast-paths", arch, compiler)?;
        shop.link(SOURCE, "app", &["--instrument=profile"])?;
        let expected = shop.program("app").succeed()?;
        let counts = |options: &[&str]| -> Result<[u64; 2]> {
            shop.link(
                SOURCE,
                "app",
                &[&["--profile=profile", "--verify", "--report=report.json"], options].concat(),
            )?;
            assert_eq!(shop.program("app").succeed()?, expected, "{arch} {compiler} {options:?}");
            let report = shop.report()?;
            let count = |key: &str| report["stats"]["after"][key].as_u64().context("a count");
            Ok([count("executed_instructions")?, count("calls")?])
        };
        let neither = counts(&["--shrink-wrap=false", "--inline-fast-paths=false"])?;
        let (wrapped, both) = (counts(&["--inline-fast-paths=false"])?, counts(&[])?);
        assert!(
            wrapped[0] + 2 * CALLS < neither[0] && wrapped[1] == neither[1],
            "{arch} {compiler}: {wrapped:?} {neither:?}"
        );
        assert!(both[1] + CALLS * 9 / 10 < wrapped[1], "{arch} {compiler}: {both:?} {wrapped:?}");
    }
    Ok(())
}

/// Each instruction of `append` gets other registers or another offset in turn, in its fast path and its side exit.
#[test]
fn the_verifier_notices_any_change_to_a_fast_path() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("fast-path-damage", arch, "clang")?;
        shop.link(SOURCE, "plain", &["-Wl,-q"])?;
        let hotlink = |words: &str| {
            let mut hotlink = command(HOTLINK);
            hotlink.current_dir(&shop.folder).args(words.split(' '));
            hotlink
        };
        hotlink("rewrite plain -o counting --instrument=profile").succeed()?;
        shop.program("counting").succeed()?;
        hotlink("rewrite plain -o app --profile=profile --split-functions=false --verify").succeed()?;

        let bytes = fs::read(shop.path("app"))?;
        let (code, mut damaged) = (code_of(&bytes, "append")?, 0);
        for (address, end) in boundaries(&shop, &code.addresses)? {
            let at = |address: u64| code.offset + (address - code.addresses.start) as usize;
            // The lowest bit of a register or of an offset, wherever the ISA has one.
            let (byte, bit) = match arch {
                "x86_64" => (at(end) - 1, 1),
                "aarch64" => (at(address), 1),
                _ => (at(address), 0x80),
            };
            fs::write(
                shop.path("damaged"),
                [&bytes[..byte], &[bytes[byte] ^ bit], &bytes[byte + 1..]].concat(),
            )?;
            hotlink("verify plain damaged").fail().with_context(|| format!("{arch} at {address:#x}"))?;
            damaged += 1;
        }
        assert!(damaged > 15, "{arch}: {damaged}");
    }
    Ok(())
}

struct Code {
    addresses: std::ops::Range<u64>,
    offset: usize,
}

fn code_of(bytes: &[u8], name: &str) -> Result<Code> {
    use object::{Object, ObjectSection, ObjectSymbol};
    let file = object::File::parse(bytes)?;
    let symbol = file.symbol_by_name(name).context("the function")?;
    let section = file.section_by_index(symbol.section_index().context("its section")?)?;
    let offset = section.file_range().context("its bytes")?.0 + symbol.address() - section.address();
    Ok(Code { addresses: symbol.address()..symbol.address() + symbol.size(), offset: offset as usize })
}

/// The start and the end of each instruction in a range.
fn boundaries(shop: &Workshop, range: &std::ops::Range<u64>) -> Result<Vec<(u64, u64)>> {
    let all = [shop.disassemble("app", ".text.hotlink")?, shop.disassemble("app", ".text")?].concat();
    let starts: Vec<u64> =
        all.iter().map(|line| line.0).filter(|address| range.contains(address)).chain([range.end]).collect();
    Ok(starts.windows(2).map(|pair| (pair[0], pair[1])).collect())
}
