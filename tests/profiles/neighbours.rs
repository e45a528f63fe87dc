//! The programs of one build, which share library code, and of which only one is trained.

use std::env::consts::ARCH;

use anyhow::Result;

use crate::app::App;
use crate::support::{Host, Run};

/// Most names and most of the weight are the library's.
const SOURCES: [(&str, &str); 4] = [
    (
        "library.c",
        "volatile int sink; void a(void) {} void b(void) {} void c(void) {}
         void shared(int n) { while (n--) sink += n; }",
    ),
    (
        "server.c",
        "extern volatile int sink; void shared(int);
         void serve(int n) { while (n--) sink ^= n; }
         int main(void) { shared(30000000); serve(10000000); }",
    ),
    (
        "edited.c",
        "extern volatile int sink; void shared(int);
         void serve(int n) { while (n--) sink ^= n; }
         int main(int count, char **words) { if (count > 9) return *words[1]; shared(30); serve(10); }",
    ),
    ("client.c", "void shared(int); int main(void) { shared(3); }"),
];

fn is_optimized(app: &App, file: &str) -> Result<bool> {
    Ok(app.command("readelf", &format!("-SW {file}")).succeed()?.contains(".hotlink.info"))
}

#[test]
fn a_whole_builds_profile_serves_the_trained_program_and_its_next_version_only() -> Result<()> {
    let app = App::empty("neighbours", ARCH)?;
    SOURCES.iter().try_for_each(|(name, text)| app.write(name, text))?;
    app.command("gcc", "-O1 -fno-inline -c library.c server.c edited.c client.c").finish()?;
    let link = |main: &str, output: &str, flags: &str| {
        let mut gcc = app.command("gcc", &format!("{main}.o library.o -o {output} -Wl,--build-id"));
        gcc.args(Host::Gnu.hosted()).env("HOTLINK_FLAGS", flags);
        gcc
    };
    link("server", "counting", "--hotlink-instrument=counts").finish()?;
    app.command("./counting", "").finish()?;
    app.hotlink("profile convert counts -o counts.hlprof").finish()?;
    link("server", "sampled", "").finish()?;
    app.command("perf", "record -q -N -e cpu-clock:u -F 10000 -o perf.data ./sampled").finish()?;

    for profile in ["counts", "counts.hlprof", "perf.data"] {
        for (main, is_served) in [("server", true), ("edited", true), ("client", false)] {
            link(main, "out", &format!("--hotlink-profile={profile}")).finish()?;
            assert_eq!(is_optimized(&app, "out")?, is_served, "{main} with {profile}");
        }
    }

    // Without the program that ran, nobody can tell which link the recording is for.
    app.command("rm", "sampled").finish()?;
    assert!(link("server", "out", "--hotlink-profile=perf.data").fail()?.contains("sampled: No such file"));
    Ok(())
}

#[test]
fn two_rust_programs_are_told_apart_by_their_crates() -> Result<()> {
    let app = App::empty("rust-neighbours", ARCH)?;
    let build = |name: &str| {
        app.write(&format!("{name}.rs"), format!("fn main() {{ println!(\"{name}\") }}"))?;
        app.command("rustc", &format!("-Clink-arg=-Wl,-q,-S {name}.rs")).finish()
    };
    build("one")?;
    build("two")?;
    app.hotlink("rewrite one -o counting --instrument counts").finish()?;
    app.command("./counting", "").finish()?;
    app.hotlink("rewrite one -o out --profile counts").finish()?;
    assert!(app.hotlink("rewrite two -o out --profile counts").fail()?.contains("another program"));
    Ok(())
}
