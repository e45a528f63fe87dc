//! `align-blocks` keeps a hot loop within one cache line.

use std::fs;

use anyhow::Result;

use crate::Workshop;
use crate::support::{ARCHES, Run};

const CACHE_LINE: u64 = 64;
const LOOPS: usize = 16;

/// Each function has more code before its loop than the last, so the loops start all over a cache line.
fn source() -> String {
    let function = |number: usize| {
        let prelude = "sink = sink + 1; ".repeat(number + 1);
        format!(
            "__attribute__((noinline)) void spin{number}(long n) {{ {prelude} \
             do sink = sink * 3 + n, sink = sink ^ n; while (--n); }}\n"
        )
    };
    let calls: String = (0..LOOPS).map(|number| format!("spin{number}(count * 5000);")).collect();
    let functions: String = (0..LOOPS).map(function).collect();
    format!("static volatile unsigned long sink;\n{functions}int main(int count, char **words) {{ {calls} }}")
}

/// How many of the loops lie in two cache lines.
fn straddling(shop: &Workshop) -> Result<usize> {
    let code = shop.disassemble("app", ".text.hotlink")?;
    let extent = |(address, len, text): &(u64, usize, String)| {
        let (operands, symbol) = text.split_once(" <")?;
        let head = u64::from_str_radix(operands.rsplit_once("0x")?.1, 16).ok()?;
        let is_branch = !operands.trim_start().starts_with("adrp") && symbol.contains('+');
        let is_loop = is_branch && symbol.starts_with("spin") && !symbol.contains('.') && head < *address;
        is_loop.then(|| [head, address + *len as u64 - 1].map(|address| address / CACHE_LINE))
    };
    let loops: Vec<_> = code.iter().filter_map(extent).collect();
    assert_eq!(loops.len(), LOOPS);
    Ok(loops.iter().filter(|[first, last]| first != last).count())
}

#[test]
fn no_hot_loop_crosses_a_cache_line() -> Result<()> {
    for arch in ARCHES {
        let shop = Workshop::new("alignment", arch, "clang")?;
        fs::write(shop.path("loops.c"), source())?;
        let link = |options: &[&str]| {
            let flags =
                ["-fno-unroll-loops", "-falign-loops=1", "--verify", "--inline-small-functions=false"];
            shop.link("loops.c", "app", &[&flags, options].concat())?;
            shop.program("app").succeed()
        };
        link(&["--instrument=profile"])?;
        link(&["--profile=profile", "--align-blocks=false"])?;
        assert!(straddling(&shop)? > 0, "no loop needs padding on {arch}");
        link(&["--profile=profile"])?;
        assert_eq!(straddling(&shop)?, 0, "{arch}");
    }
    Ok(())
}
