use std::io;

use super::*;

/// IP, TID, TIME and BRANCH_STACK.
const SAMPLE_TYPE: u64 = 0x807;
const SAMPLE_ID_ALL: u64 = 1 << 18;

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, misc: u64, body: &[u8]) -> Vec<u8> {
    [&bytes(&[kind | misc << 32 | (body.len() as u64 + 8) << 48]), body].concat()
}

fn attribute() -> Vec<u8> {
    bytes(&[1 | 80 << 32, 0, 0, SAMPLE_TYPE, 0, SAMPLE_ID_ALL, 0, 0, 0, 0])
}

fn map(time: u64, pid: u64, start: u64, path: &[u8; 8]) -> Vec<u8> {
    record(10, 0, &bytes(&[pid, start, 0x1000, 0x2000, 0, 0, 0, 5, u64::from_le_bytes(*path), pid, time]))
}

fn fork(time: u64, pid: u64, parent: u64) -> Vec<u8> {
    record(7, 0, &bytes(&[pid | parent << 32, 0, time, pid, time]))
}

fn exec(time: u64, pid: u64) -> Vec<u8> {
    record(3, 1 << 13, &bytes(&[pid, 0, pid, time]))
}

fn sample(time: u64, pid: u64, address: u64, stack: &[[u64; 3]]) -> Vec<u8> {
    record(9, 0, &bytes(&[&[address, pid, time, stack.len() as u64], stack.as_flattened()].concat()))
}

fn piped(records: &[u8]) -> Vec<u8> {
    [MAGIC, &bytes(&[16]), &record(64, 0, &attribute()), records].concat()
}

/// With the build ID `id` for `/app`.
fn filed(records: &[u8]) -> Vec<u8> {
    let (data, size) = (104 + 96, records.len() as u64);
    let header = bytes(&[104, 96, 104, 96, data, size, 0, 0, 1 << 2, 0, 0, 0]);
    let id = record(0, 1 << 15, &[&[0; 4][..], b"id", &[0; 18], &[2, 0, 0, 0], b"/app\0\0\0\0"].concat());
    let features = bytes(&[data + size + 16, id.len() as u64]);
    [MAGIC, &header, &attribute(), &bytes(&[0, 0]), records, &features, &id].concat()
}

fn read_bytes(file: &[u8]) -> Result<Vec<Recorded>, Fault> {
    read(io::Cursor::new(file))
}

fn samples(file: &Recorded) -> Vec<(u64, u64)> {
    let mut samples = Vec::from_iter(file.trace.samples.clone());
    samples.sort_unstable();
    samples
}

/// Process 2 is forked from 1, then runs another file at the same address. The records are out of order.
fn two_processes() -> Vec<u8> {
    let records = [
        sample(30, 2, 0x7010, &[]),
        sample(60, 2, 0x7020, &[]),
        map(50, 2, 0x7000, b"/other\0\0"),
        exec(40, 2),
        sample(45, 2, 0x7030, &[]),
        fork(20, 2, 1),
        map(10, 1, 0x7000, b"/app\0\0\0\0"),
        sample(70, 1, 0x7010, &[]),
    ];
    records.concat()
}

#[test]
fn samples_go_to_the_file_that_was_mapped_at_their_time() {
    let stream = zstd::encode_all(&two_processes()[..], 1).unwrap();
    let compressed: Vec<u8> = stream.chunks(7).flat_map(|piece| record(81, 0, piece)).collect();
    for file in [filed(&two_processes()), piped(&two_processes()), filed(&compressed)] {
        let files = read_bytes(&file).unwrap();
        let found: Vec<_> = files.iter().map(|file| (file.path.to_str().unwrap(), samples(file))).collect();
        assert_eq!(found, [("/app", vec![(0x2010, 2)]), ("/other", vec![(0x2020, 1)])]);
    }
    assert_eq!(read_bytes(&filed(&two_processes())).unwrap()[0].build_id.as_deref(), Some(&b"id"[..]));
}

#[test]
fn a_branch_stack_gives_branches_and_the_runs_between_them() {
    let newest_first = [[0x7030, 0x9000, 0], [0x7008, 0x7020, 1], [0x9010, 0x7000, 0]];
    let records = [map(1, 1, 0x7000, b"/app\0\0\0\0"), sample(2, 1, 0x9004, &newest_first)].concat();
    let mut expected = Trace { events: ["cpu-clock".into()].into(), ..Trace::default() };
    expected.add_branch(ELSEWHERE, 0x2000, 1, 0);
    expected.add_run(0x2000, 0x2008, 1);
    expected.add_branch(0x2008, 0x2020, 1, 1);
    expected.add_run(0x2020, 0x2030, 1);
    expected.add_branch(0x2030, ELSEWHERE, 1, 0);
    assert_eq!(read_bytes(&filed(&records)).unwrap()[0].trace, expected);
}

#[test]
fn a_truncated_file_is_refused_and_a_damaged_one_gains_no_samples() {
    let file = filed(&two_processes());
    for length in MAGIC.len()..file.len() {
        assert_eq!(read_bytes(&file[..length]).unwrap_err().cause, "the recording is truncated");
    }
    for (position, byte) in (0..file.len()).flat_map(|position| [(position, 0), (position, 0xff)]) {
        let mut damaged = file.clone();
        damaged[position] = byte;
        let files = read_bytes(&damaged).unwrap_or_default();
        assert!(files.iter().flat_map(samples).map(|(_, count)| count).sum::<u64>() <= 4);
    }
}

/// An event with this ID, whose samples start with it.
fn event(id: u64, kind: u64, config: u64, branch_filter: Option<u64>) -> Vec<u8> {
    let sample_type = 1 << 16 | if branch_filter.is_some() { SAMPLE_TYPE } else { 0b111 };
    let filter = branch_filter.unwrap_or(0);
    record(64, 0, &bytes(&[kind | 80 << 32, config, 0, sample_type, 0, 0, 0, 0, 0, filter, id]))
}

/// What is read of `/app`, if each event has one sample, at the offset of its ID.
fn trace_of(events: &[Vec<u8>]) -> Trace {
    let samples = (1..=events.len() as u64)
        .map(|id| record(9, 0, &bytes(&[id, 0x7000 + id, 1, 2, 2, 0x7030, 0x7040, 0, 0x7008, 0x7020, 0])));
    let map = map(1, 1, 0x7000, b"/app\0\0\0\0");
    let file = [MAGIC, &bytes(&[16]), &events.concat(), &map, &samples.collect::<Vec<_>>().concat()].concat();
    read_bytes(&file).unwrap().remove(0).trace
}

#[test]
fn a_filtered_branch_stack_gives_only_its_sample() {
    let (user, kernel, any, calls, returns, conditional, call_stack) = (1, 2, 8, 16, 32, 1 << 10, 1 << 11);
    for filter in [user | calls | returns, user | conditional, user | call_stack, kernel | any] {
        let trace = trace_of(&[event(1, 0, 0, Some(filter))]);
        assert!(trace.branches.is_empty() && trace.runs.is_empty() && trace.samples.len() == 1, "{filter}");
    }
    for filter in [any, user | any, user | kernel | any | calls] {
        assert_eq!(trace_of(&[event(1, 0, 0, Some(filter))]).runs.len(), 1, "{filter}");
    }
}

#[test]
fn of_different_events_only_the_most_useful_is_read() {
    let read = |events: &[Vec<u8>]| {
        let trace = trace_of(events);
        let ids: BTreeSet<u64> = trace.samples.keys().map(|offset| offset - 0x2000).collect();
        (Vec::from_iter(ids), Vec::from_iter(trace.events).join(" "))
    };
    let (page_faults, clock) = (event(1, 1, 2, None), event(2, 1, 0, None));
    assert_eq!(read(&[page_faults.clone(), clock.clone()]), (vec![2], "cpu-clock".into()));
    assert_eq!(read(&[page_faults, clock, event(3, 0, 4, Some(8))]), (vec![3], "branches".into()));
    let on_two_kinds_of_core = [event(1, 0, 4 << 32, None), event(2, 0, 8 << 32, None), event(3, 0, 3, None)];
    assert_eq!(read(&on_two_kinds_of_core), (vec![1, 2], "cycles".into()));
}
