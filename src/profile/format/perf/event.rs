//! What a recording sampled, and how much that says about which code runs.

// The types of event.
const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;

const HARDWARE_NAMES: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 7] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
];

// The bits of `branch_sample_type`.
const USER: u64 = 1 << 0;
const KERNEL_OR_HYPERVISOR: u64 = 0b11 << 1;
const ANY: u64 = 1 << 3;
/// Calls, returns, indirect calls, aborts, conditional branches, indirect jumps and direct calls.
const KINDS: u64 = 0b1111 << 4 | 1 << 10 | 0b11 << 12;
const IN_TRANSACTION: u64 = 1 << 8;
/// The stack holds the open calls, not the latest branches.
const CALL_STACK: u64 = 1 << 11;

/// Whether a stack lists all the branches that a program took. Only then did it run straight from each to the next.
pub fn has_every_branch(filter: u64) -> bool {
    let has = |bits| filter & bits != 0;
    (has(ANY) || !has(KINDS))
        && (has(USER) || !has(KERNEL_OR_HYPERVISOR))
        && !has(IN_TRANSACTION | CALL_STACK)
}

/// Samples for which this is equal can be summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sampled {
    kind: u32,
    config: u64,
    /// Whether they come with whole branch stacks.
    pub has_branches: bool,
}

impl Sampled {
    pub fn new(kind: u32, config: u64, has_branches: bool) -> Sampled {
        // On a processor with two kinds of core, the upper half says which kind counts.
        let config = if matches!(kind, HARDWARE | CACHE) { config & u64::from(u32::MAX) } else { config };
        Sampled { kind, config, has_branches }
    }

    pub fn name(self) -> String {
        let names: &[&str] = match self.kind {
            HARDWARE => &HARDWARE_NAMES,
            SOFTWARE => &SOFTWARE_NAMES,
            _ => &[],
        };
        let by_number = || format!("event-{}-{:x}", self.kind, self.config);
        names.get(self.config as usize).map_or_else(by_number, |&name| name.into())
    }

    /// Branch stacks say most. Of plain samples, inference expects those that measure time.
    pub fn usefulness(self) -> impl Ord {
        let name = self.name();
        (self.has_branches, measure(&name) == TIME, matches!(&*name, "instructions" | "branches"))
    }
}

const TIME: &str = "time";

/// What an event's samples are in proportion to. The name may have modifiers, as in `cycles:u`.
pub fn measure(event: &str) -> &str {
    match event.split(':').next().unwrap_or(event) {
        "cycles" | "cpu-cycles" | "ref-cycles" | "bus-cycles" | "cpu-clock" | "task-clock" => TIME,
        other => other,
    }
}
