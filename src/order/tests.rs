use proptest::prelude::*;

use super::*;

fn graph(nodes: &[(u64, u64)], edges: &[(u32, u32, u64)]) -> (Vec<Node>, Vec<Edge>) {
    (
        nodes.iter().map(|&(size, count)| Node { size, count }).collect(),
        edges.iter().map(|&(from, to, count)| Edge { from, to, count, offset: 0 }).collect(),
    )
}

#[test]
fn the_likely_arm_falls_through_and_idle_blocks_go_last() {
    let (nodes, edges) = graph(
        &[(8, 100), (8, 0), (8, 10), (8, 90), (8, 100)],
        &[(0, 1, 0), (0, 2, 10), (0, 3, 90), (1, 4, 0), (2, 4, 10), (3, 4, 90)],
    );
    assert_eq!(ext_tsp(&nodes, &edges), [0, 3, 4, 2, 1]);
}

#[test]
fn a_loop_is_rotated_so_that_its_exit_falls_through() {
    // 1 tests the condition, 2 is the body, and 3 follows the loop.
    let (nodes, edges) =
        graph(&[(8, 10), (8, 110), (8, 100), (8, 10)], &[(0, 1, 10), (1, 2, 100), (2, 1, 100), (1, 3, 10)]);
    assert_eq!(ext_tsp(&nodes, &edges), [0, 2, 1, 3]);
}

#[test]
fn callees_follow_their_callers_and_dense_groups_come_first() {
    let (nodes, edges) =
        graph(&[(64, 10), (64, 1000), (64, 0), (64, 10), (64, 1000)], &[(3, 0, 10), (4, 1, 1000)]);
    assert_eq!(hfsort(&nodes, &edges), [4, 1, 3, 0, 2]);
    let at_the_end: Vec<Edge> = edges.iter().map(|&edge| Edge { offset: 60, ..edge }).collect();
    assert_eq!(cdsort(&nodes, &at_the_end), [4, 1, 3, 0, 2]);
}

#[test]
fn a_dispatcher_with_many_cases_falls_into_its_hottest() {
    let cases = 2..5000;
    let mut nodes = vec![(8, 1), (8, 0)];
    nodes.extend(cases.clone().map(|case| (24, u64::from(case) * 1000)));
    let mut edges = vec![(0, 1, 1)];
    edges.extend(cases.flat_map(|case| [(1, case, u64::from(case) * 1000), (case, 1, 1)]));
    let (nodes, edges) = graph(&nodes, &edges);
    assert!(ext_tsp(&nodes, &edges).windows(2).any(|pair| pair == [1, 4999]));
}

fn any_graph() -> impl Strategy<Value = (Vec<Node>, Vec<Edge>)> {
    let count = || prop_oneof![Just(0), 0..1000u64, Just(u64::MAX)];
    (1..40u32).prop_flat_map(move |len| {
        let nodes = prop::collection::vec((0..300u64, count()), len as usize);
        let edges = prop::collection::vec((0..len, 0..len, count()), 0..80);
        (nodes, edges).prop_map(|(nodes, edges)| graph(&nodes, &edges))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_order_is_a_repeatable_permutation((nodes, edges) in any_graph()) {
        prop_assert_eq!(ext_tsp(&nodes, &edges)[0], 0);
        for algorithm in [ext_tsp, cdsort, hfsort] {
            let mut order = algorithm(&nodes, &edges);
            prop_assert_eq!(&order, &algorithm(&nodes, &edges));
            order.sort_unstable();
            prop_assert!(order.into_iter().eq(0..nodes.len() as u32));
        }
    }
}
