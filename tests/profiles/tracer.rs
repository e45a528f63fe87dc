//! Makes what branch-recording hardware would, from a run that qemu traced instruction by instruction.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use object::{Object, ObjectSegment};

use crate::app::{App, COUNT};
use crate::support::Run;

const JUMPS: [&str; 6] = ["jmp", "jmpq", "b", "br", "j", "jr"];
const PROCESS: u64 = 7;
const STACK_DEPTH: usize = 32;

// Record types, and bits of `sample_type`.
const MAPPING: u64 = 1;
const SAMPLE: u64 = 9;
const ATTRIBUTE: u64 = 64;
const IP_AND_PROCESS: u64 = 0b11;
const BRANCH_STACK: u64 = 1 << 11;

pub struct Trace {
    binary: PathBuf,
    /// Every instruction that ran in the binary.
    steps: Vec<u64>,
    /// The source and target of each taken branch into, within or out of the binary.
    pub branches: Vec<(u64, u64)>,
}

impl Trace {
    pub fn of(app: &App, binary: &str) -> Result<Trace> {
        let libraries = if app.arch == std::env::consts::ARCH {
            "/".into()
        } else {
            format!("/usr/{}-linux-gnu", app.arch)
        };
        let arguments = format!("-L {libraries} -singlestep -d exec,nochain -D trace.log {binary} {COUNT}");
        app.command(&format!("qemu-{}", app.arch), &arguments).finish()?;
        let hex = |word: &str| u64::from_str_radix(word.trim(), 16).ok();
        let executed: Vec<u64> =
            app.read("trace.log")?.lines().filter_map(|line| hex(line.split('/').nth(1)?)).collect();
        fs::remove_file(app.folder.join("trace.log"))?;

        let listing =
            app.command("llvm-objdump-22", &format!("-dz --no-show-raw-insn {binary}")).succeed()?;
        let instructions: Vec<(u64, &str)> = listing
            .lines()
            .filter_map(|line| line.split_once(':'))
            .filter_map(|(address, text)| Some((hex(address)?, text.split_whitespace().next()?)))
            .collect();
        // Where each instruction goes if it does not branch. A jump to the next one is a branch too.
        let next: HashMap<u64, u64> = instructions
            .iter()
            .zip(instructions.iter().skip(1).map(|next| next.0).chain([0]))
            .map(|(&(address, name), next)| (address, if JUMPS.contains(&name) { 0 } else { next }))
            .collect();
        let pairs = || executed.windows(2).map(|pair| (pair[0], pair[1]));
        let is_taken =
            |&(from, to): &(u64, u64)| next.get(&from).map_or(next.contains_key(&to), |&after| after != to);
        Ok(Trace {
            binary: app.folder.join(binary),
            steps: executed.iter().copied().filter(|address| next.contains_key(address)).collect(),
            branches: pairs().filter(is_taken).collect(),
        })
    }

    /// A recording whose stacks hold every branch once.
    pub fn with_branch_stacks(&self) -> Result<Vec<u8>> {
        let sample = |stack: &[(u64, u64)]| {
            let entries = stack.iter().rev().flat_map(|&(from, to)| [from, to, 0]);
            [stack[0].0, PROCESS, stack.len() as u64].into_iter().chain(entries).collect()
        };
        self.recording(IP_AND_PROCESS | BRANCH_STACK, self.branches.chunks(STACK_DEPTH).map(sample))
    }

    /// A recording of one instruction in `period`.
    pub fn with_samples(&self, period: usize) -> Result<Vec<u8>> {
        self.recording(
            IP_AND_PROCESS,
            self.steps.iter().step_by(period).map(|&address| vec![address, PROCESS]),
        )
    }

    /// BOLT's pre-aggregated text, with a line for each branch and the run after it.
    pub fn aggregated(&self) -> String {
        let line = |pair: &[(u64, u64)]| format!("T {:x} {:x} {:x} 1\n", pair[0].0, pair[0].1, pair[1].0);
        self.branches.windows(2).map(line).collect()
    }

    fn recording(&self, sample_type: u64, samples: impl Iterator<Item = Vec<u64>>) -> Result<Vec<u8>> {
        let bytes = |words: &[u64]| -> Vec<u8> { words.iter().flat_map(|word| word.to_le_bytes()).collect() };
        let record =
            |kind: u64, body: Vec<u8>| [bytes(&[kind | (body.len() as u64 + 8) << 48]), body].concat();
        let mut path = self.binary.clone().into_os_string().into_encoded_bytes();
        path.resize((path.len() + 1).next_multiple_of(8), 0);

        let mut file = [&b"PERFILE2"[..], &bytes(&[16])].concat();
        file.extend(record(ATTRIBUTE, bytes(&[64 << 32, 0, 0, sample_type, 0, 0, 0, 0])));
        for segment in object::File::parse(&*fs::read(&self.binary)?)?.segments() {
            let (offset, size) = segment.file_range();
            file.extend(record(
                MAPPING,
                [bytes(&[PROCESS, segment.address(), size, offset]), path.clone()].concat(),
            ));
        }
        file.extend(samples.flat_map(|sample| record(SAMPLE, bytes(&sample))));
        Ok(file)
    }
}
