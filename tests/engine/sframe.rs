//! `.sframe` follows the code. The verifier compares its rules at every instruction.

use anyhow::Result;

use crate::Workshop;
use crate::support::{Host, PROJECT, Run, command, compiler};

#[test]
fn moved_functions_are_described_where_they_now_are() -> Result<()> {
    for (arch, host) in [("x86_64", Host::Gnu), ("aarch64", Host::Gnu), ("x86_64", Host::Lld)] {
        let shop = Workshop::new("sframe", arch, "gcc")?;
        let mut gcc = compiler("gcc", arch, false);
        gcc.current_dir(&shop.folder).args(host.hosted()).args(["-O2", "-Wa,--gsframe", "-o", "app"]);
        gcc.arg(format!("{PROJECT}/tests/engine/programs/passes.c"));
        gcc.arg("-Wl,--hotlink-shuffle=1,--hotlink-verify,--hotlink-report=report.json").succeed()?;
        shop.program("app").succeed()?;

        let report = shop.report()?;
        let joins =
            report["moved"].as_array().into_iter().flatten().find(|function| function["name"] == "joins");
        let address =
            joins.and_then(|joins| joins["hot"]["address"].as_u64()).expect("the function has moved");
        let listing = command(format!("{arch}-linux-gnu-readelf"))
            .args(["--sframe", "-SW"])
            .arg(shop.path("app"))
            .succeed()?;
        // lld only strings the inputs' tables together, which no tool can use.
        let expected = if host == Host::Gnu { format!("pc = {address:#x},") } else { ".text.hotlink".into() };
        assert!(
            listing.contains(&expected) && listing.contains(".sframe") == (host == Host::Gnu),
            "{listing}"
        );
    }
    Ok(())
}

#[test]
fn a_fast_path_has_rules_for_its_own_frame() -> Result<()> {
    for arch in ["x86_64", "aarch64"] {
        let shop = Workshop::new("sframe-fast-paths", arch, "gcc")?;
        for option in ["instrument=profile", "profile=profile"] {
            let mut gcc = compiler("gcc", arch, false);
            gcc.current_dir(&shop.folder).args(Host::Gnu.hosted()).args([
                "-O2",
                "-Wa,--gsframe",
                "-o",
                "app",
            ]);
            gcc.arg(format!("{PROJECT}/tests/engine/programs/fast-paths.c"));
            gcc.arg(format!("-Wl,--hotlink-{option},--hotlink-verify,--hotlink-report=report.json"))
                .succeed()?;
            shop.program("app").succeed()?;
        }
        let stats = &shop.report()?["stats"];
        assert!(
            stats["after"]["calls"].as_u64() < stats["before"]["calls"].as_u64().map(|calls| calls - 15_000)
        );
    }
    Ok(())
}
