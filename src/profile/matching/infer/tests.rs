use proptest::prelude::*;

use super::Evidence::Count;
use super::*;

/// Block 0 is the entry and the last block is the exit.
fn graph(evidence: &[Evidence], jumps: &[(usize, usize)]) -> (Vec<Block>, Vec<Jump>) {
    let block = |(index, &evidence)| Block {
        evidence,
        is_empty: false,
        is_entry: index == 0,
        is_exit: index + 1 == jumps.iter().map(|&(_, to)| to + 1).max().unwrap_or(1),
        is_unlikely: false,
    };
    let jump = |&(from, to): &(usize, usize)| Jump {
        from,
        to,
        count: None,
        falls_through: to == from + 1,
        expected_share: None,
    };
    (evidence.iter().enumerate().map(block).collect(), jumps.iter().map(jump).collect())
}

fn samples(count: u64) -> Evidence {
    Evidence::Samples(Timing { samples: count as f64, duration: 10.0 })
}

const DIAMOND: &[(usize, usize)] = &[(0, 1), (0, 2), (1, 3), (2, 3)];

#[test]
fn missing_counts_follow_from_the_known_ones() {
    let (blocks, jumps) = graph(&[Count(100), Count(30), Evidence::None, Count(100)], DIAMOND);
    assert_eq!(
        from_counts(&blocks, &jumps),
        Counts { blocks: vec![100, 30, 70, 100], jumps: vec![30, 70, 30, 70] }
    );
}

#[test]
fn a_wrong_count_is_outvoted() {
    let (blocks, jumps) = graph(&[Count(50), Count(50), Count(900), Count(50)], &[(0, 1), (1, 2), (2, 3)]);
    assert_eq!(from_counts(&blocks, &jumps).blocks, [50; 4]);
}

#[test]
fn an_unsampled_arm_stays_warm_unless_it_is_unlikely() {
    let (mut blocks, jumps) = graph(&[samples(40), samples(0), samples(40), samples(40)], DIAMOND);
    let counts = from_samples(&blocks, &jumps);
    assert!((3900..4100).contains(&counts.blocks[2]) && (1..100).contains(&counts.blocks[1]), "{counts:?}");
    blocks[1].is_unlikely = true;
    assert_eq!(from_samples(&blocks, &jumps).blocks[1], 0);
}

#[test]
fn expectation_decides_a_branch_until_samples_do() {
    for (evidence, hotter) in [([1, 0, 0, 0], 2), ([40, 40, 0, 40], 1)] {
        let (blocks, mut jumps) = graph(&evidence.map(samples), DIAMOND);
        (jumps[0].expected_share, jumps[1].expected_share) = (Some(0.1), Some(0.9));
        let counts = from_samples(&blocks, &jumps);
        assert!(counts.blocks[hotter] > counts.blocks[3 - hotter], "{counts:?}");
    }
}

#[test]
fn a_sampled_loop_is_entered_and_left() {
    let (blocks, jumps) = graph(&[0, 500, 0].map(samples), &[(0, 1), (1, 1), (1, 2)]);
    let counts = from_samples(&blocks, &jumps);
    assert!(counts.jumps[1] > 30_000 && counts.jumps[0] > 0 && counts.jumps[2] > 0, "{counts:?}");
}

#[test]
fn huge_counts_saturate() {
    let (blocks, jumps) =
        graph(&[Count(u64::MAX), samples(u64::MAX), Count(u64::MAX), Count(u64::MAX)], DIAMOND);
    assert!(from_counts(&blocks, &jumps).blocks[0] > u64::MAX / 2);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_cheapest_flow_balances_at_every_inner_block(
        evidence in prop::collection::vec(prop_oneof![Just(Evidence::None), (0..999u64).prop_map(Count), (0..9u64).prop_map(samples)], 12),
        shortcuts in prop::collection::vec((0..11usize, 1..12usize), 0..20),
    ) {
        let chain = (0..11).map(|block| (block, block + 1));
        let (blocks, jumps) = graph(&evidence, &Vec::from_iter(chain.chain(shortcuts)));
        let graph = Graph::new(&blocks, &jumps);
        let counts = graph.cheapest_flow();
        for block in 1..11 {
            for side in [&graph.incoming, &graph.outgoing] {
                prop_assert_eq!(side[block].iter().map(|&jump| counts.jumps[jump]).sum::<u64>(), counts.blocks[block]);
            }
        }
    }
}
