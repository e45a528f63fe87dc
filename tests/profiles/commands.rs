//! `hotlink profile`.

use anyhow::Result;

use crate::app::App;
use crate::support::{ARCHES, Run};
use crate::tracer::Trace;

#[test]
fn convert_sums_weighted_inputs_in_any_order() -> Result<()> {
    let app = App::new("convert", "x86_64")?;
    app.write("a", "1 f 4 1 g 0 0 10\n")?;
    app.write("b", "1 e 2 1 f 0 0 1\n1 f 4 1 g 0 1 3\n")?;
    app.hotlink("profile convert a b a -o one.hlprof").finish()?;
    app.hotlink("profile convert b --weighted-input 2,a -o two.hlprof").finish()?;
    app.command("cmp", "one.hlprof two.hlprof").finish()?;
    app.hotlink("profile convert one.hlprof --weighted-input 0.1,b -o sum.fdata").finish()?;
    assert_eq!(app.read("sum.fdata")?, "1 e 2 1 f 0 0 2\n1 f 4 1 g 0 2 24\n");

    assert!(app.hotlink("profile convert a -o sum.txt").fail()?.contains("must end in"));
    assert!(app.hotlink("profile convert a -o sum.yaml").fail()?.contains("--binary"));
    assert!(app.hotlink("profile convert app -o sum.fdata").fail()?.contains("app: not a profile"));
    app.write("time", "no_lbr cycles:u\n1 f 0 1\n")?;
    app.write("clock", "no_lbr cpu-clock\n1 f 0 1\n")?;
    app.write("misses", "no_lbr cache-misses\n1 f 0 1\n")?;
    app.hotlink("profile convert time clock -o time.fdata").finish()?;
    assert!(app.hotlink("profile convert time misses -o sum.fdata").fail()?.contains("cannot be added"));
    assert!(app.read("sum.fdata")?.ends_with(" 24\n"));
    Ok(())
}

#[test]
fn show_lists_the_hottest_functions_and_one_with_its_instructions() -> Result<()> {
    for arch in ARCHES {
        let app = App::new("show", arch)?;
        app.write("perf.data", Trace::of(&app, "app")?.with_branch_stacks()?)?;
        let hottest = app.hotlink("profile show perf.data --top 1").succeed()?;
        assert!(hottest.lines().count() == 3 && hottest.ends_with(" 320  classify\n"), "{hottest}");
        let listing = app.hotlink("profile show perf.data --function classify").succeed()?;
        let call = listing.lines().find(|line| line.ends_with(" 20 to rare"));
        assert!(call.is_some_and(|line| line.matches("rare").count() == 2), "{listing}");
        assert!(
            app.hotlink("profile show perf.data --function absent")
                .fail()?
                .contains("no function called absent")
        );
    }
    Ok(())
}
