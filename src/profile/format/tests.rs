use proptest::prelude::*;

use super::*;
use crate::profile::model::Location;
use crate::profile::model::trace::{ELSEWHERE, Taken};

const FDATA: &str = "\
1 a\\ b/file.c/1 4 1 a\\ b/file.c/1 1c 2 30
1 main 55 1 a\\ b/file.c/1 0 3 1000
0 [unknown] 0 1 main 0 0 1
";

const YAML: &str = "\
---
header:
  profile-version: 1
  binary-name:     'app'
  profile-flags:   [ lbr ]
  dfs-order:       false
functions:
  - name:            'main(*2)'
    fid:             1
    hash:            0xF9C9B49D6CEDF039
    exec:            1
    nblocks:         4
    blocks:
      - bid:             0
        insns:           3
        hash:            0xB500EA195B920000
        calls:           [ { off: 0x4, fid: 2, cnt: 7 } ]
        succ:            [ { bid: 2, cnt: 5, mis: 1 } ]
      - bid:             2
        insns:           1
        hash:            0x1234F000
        succ:            [ { bid: 3, cnt: 5 } ]
      - bid:             3
        insns:           1
        hash:            0x12340010
  - name:            null
    fid:             2
    hash:            0x1
    exec:            9
    nblocks:         1
...
";

fn counts(bytes: impl AsRef<[u8]>) -> Profile {
    match parse(bytes.as_ref()) {
        Ok(Content::Counts(profile)) => profile,
        other => panic!("expected counts, got {other:?}"),
    }
}

fn as_fdata(profile: &Profile) -> String {
    String::from_utf8(Format::Fdata.write(profile).unwrap()).unwrap()
}

fn complaint(bytes: impl AsRef<[u8]>) -> String {
    parse(bytes.as_ref()).unwrap_err().in_file(Path::new("p")).to_string()
}

#[test]
fn fdata_is_written_back_as_it_was_read() {
    let profile = counts(FDATA);
    assert_eq!(&*profile.functions[0].name, b"a b/file.c/1");
    assert_eq!(profile.branches[2].from, Location::OUTSIDE);
    assert_eq!(as_fdata(&profile), FDATA);
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    for clean in [FDATA, &YAML.replace("null", "f")] {
        let saved = [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', " \n\n"),
            format!("\u{feff}\n{}", clean.trim_end()),
        ];
        for text in saved {
            assert_eq!(counts(&text), counts(clean), "{text:?}");
        }
    }
}

#[test]
fn sample_headers_are_taken_in_either_order() {
    for header in ["boltedcollection\nno_lbr cycles:u\n", "no_lbr cycles:u\nboltedcollection\n"] {
        let profile = counts(format!("{header}1 f 10 3\n1 f 10 4\n4 f c 4 table 10 7\n"));
        assert_eq!(as_fdata(&profile), "no_lbr cycles:u\n1 f 10 7\n");
    }
}

#[test]
fn counts_saturate() {
    let line = "1 f 0 1 g 0 0 99999999999999999999999\n";
    let mut profile = counts(line.repeat(2));
    profile.scale(2.5);
    assert_eq!(profile.branches[0].count, u64::MAX);
    assert_eq!(as_fdata(&profile), format!("1 f 0 1 g 0 0 {}\n", i64::MAX));
}

#[test]
fn a_fault_names_its_line_and_cause() {
    assert_eq!(complaint(" \n"), "p: the profile is empty");
    assert_eq!(complaint("no_lbr\n"), "p: the profile is empty");
    assert_eq!(
        complaint(format!("{FDATA}\n1 f 0 1 g")),
        "p:5: the line ends where a hexadecimal offset below 4 GiB should be"
    );
    assert_eq!(complaint("1 f 0 1 g 0 0 -1"), "p:1: expected a branch count, found `-1`");
    assert_eq!(complaint("S 10 1\nB 10 2g 1 0"), "p:2: expected a hexadecimal address, found `2g`");
    assert!(complaint(YAML.replace("cnt: 7", "cnt: x")).starts_with("p:17: "));
    assert!(complaint("\x7fELF").starts_with("p: not a profile"));
    // The line is counted from the start of the file, not of the piece that a thread was given.
    assert!(complaint(FDATA.repeat(30_000) + "?").starts_with("p:90001: "));
}

#[test]
fn yaml_blocks_are_placed_by_their_hashes_even_past_64_kib() {
    let profile = counts(YAML.replace("null", "'null'"));
    let expected = "boltedcollection\n1 main 0 1 main f000 1 5\n1 main 4 1 null 0 0 7\n1 main f000 1 main 10010 0 5\n\
                    0 [unknown] 0 1 main 0 0 1\n0 [unknown] 0 1 null 0 0 2\n";
    assert_eq!(as_fdata(&profile), expected);
    assert_eq!(counts(Format::Yaml.write(&profile).unwrap()), profile);
}

#[test]
fn a_hashless_entry_block_and_its_self_edge_do_no_harm() {
    let sound = YAML.replace("null", "f");
    let faulty = "    blocks:\n      - { bid: 0, insns: 0, succ: [ { bid: 0, cnt: 800 } ] }\n";
    assert_eq!(counts(sound.replace("    blocks:\n", faulty)), counts(sound));
}

#[test]
fn hlprof_keeps_its_encoding() {
    let profile = counts("1 f 4 0 [unknown] 0 1 300\n");
    let bytes = Format::Hlprof.write(&profile).unwrap();
    assert_eq!(&bytes[..8], b"HLPROF\x02\0");
    assert_eq!(&bytes[16..], b"\x01\x01f\0\x01\0\x04\xff\xff\xff\xff\x0f\0\xac\x02\x01\0\0\0\0");
}

#[test]
fn hlprof_holds_everything_and_notices_damage() {
    let profile = Profile::sum(vec![counts(YAML.replace("null", "f")), counts("no_lbr cycles\n1 f 10 3")]);
    assert!(Format::Fdata.write(&profile).is_err());
    let mut bytes = Format::Hlprof.write(&profile).unwrap();
    assert_eq!(counts(&bytes), profile);
    for length in 6..bytes.len() {
        assert_eq!(complaint(&bytes[..length]), "p: the profile is truncated or damaged");
    }
    bytes[6] = 3;
    assert_eq!(complaint(&bytes), "p: the profile has format version 3; this hotlink reads 1 to 2");
}

#[test]
fn aggregated_traces_are_branches_followed_by_runs() {
    let Ok(Content::Addresses(trace)) =
        parse(b"B 10 20 5 1\nT ab12:10 20 28 2\nT X:0 40 ffffffffffffffff 1\nF 20 28 1")
    else {
        panic!("expected addresses");
    };
    assert_eq!(trace.branches[&(0x10, 0x20)], Taken { count: 7, mispredicted: 1 });
    assert_eq!(trace.branches[&(ELSEWHERE, 0x40)].count, 1);
    assert_eq!(Vec::from_iter(trace.runs), [((0x20, 0x28), 3)]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn damaged_text_is_refused_or_survives_a_round_trip(
        sample in prop::sample::select(vec![FDATA.to_owned(), YAML.replace("null", "f")]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(b"0f9 \n\\-:[".to_vec())), 1..4),
    ) {
        let mut bytes = sample.into_bytes();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(Content::Counts(profile)) = parse(&bytes) {
            prop_assert_eq!(counts(Format::Hlprof.write(&profile).unwrap()), profile);
        }
    }
}
