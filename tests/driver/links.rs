//! What a link line can ask for besides the rewrite.

use anyhow::Result;
use object::Object;

use crate::project::{Project, SHUFFLE, assert_mentions, section_names, with_each_host};
use crate::support::{self, Host, Run, text};

#[test]
fn a_link_is_silent_and_leaves_only_its_output() -> Result<()> {
    with_each_host("silent", |project, host| {
        let before = project.files()?.len();
        let ended = project.link(host).args(["-Wl,--hotlink-profile=app.fdata", "-Wl,-O2"]).finish()?;
        assert_eq!(text(&[ended.stdout, ended.stderr].concat()), "");
        assert_eq!(project.files()?.len(), before + 1);
        assert!(!section_names(&project.path("app"))?.contains(&".rela.text".into()));
        project.expect_rewritten("app")
    })
}

#[test]
fn the_bytes_depend_on_neither_threads_nor_the_output_name() -> Result<()> {
    with_each_host("deterministic", |project, host| {
        project.link(host).args(["-static", SHUFFLE, "-Wl,--hotlink-threads=1"]).finish()?;
        project.link(host).args(["-static", SHUFFLE, "-Wl,--hotlink-threads=5", "-o", "other"]).finish()?;
        assert!(project.read("app")? == project.read("other")?);
        project.expect_rewritten("app")
    })
}

#[test]
fn a_large_link_goes_through_a_temporary_file_and_nothing_shows_it() -> Result<()> {
    with_each_host("large", |project, host| {
        let link = |temporary: &str| {
            std::fs::create_dir(project.path(temporary))?;
            let mut command = project.link(host);
            command.env("TMPDIR", project.path(temporary)).arg("-Wl,--hotlink-profile=app.fdata");
            command.args(["-Wl,--dependency-file=app.d", "-Wl,-Map=app.map"]).succeed()?;
            assert_eq!(project.path(temporary).read_dir()?.count(), 0);
            assert!(!text(&project.read("app.map")?).contains(temporary));
            anyhow::Ok([project.read("app")?, project.read("app.d")?])
        };
        let small = link("for-small")?;
        std::fs::File::options().write(true).open(project.path("app.o"))?.set_len(64 << 20)?;
        assert!(link("for-large")? == small);
        project.expect_rewritten("app")
    })
}

#[test]
fn the_verified_bytes_are_those_that_are_written_otherwise() -> Result<()> {
    with_each_host("verified-bytes", |project, host| {
        project.link(host).args(["-static", "-Wl,--hotlink-instrument=counts"]).succeed()?;
        project
            .link(host)
            .args(["-static", "-Wl,--hotlink-instrument=counts", "-Wl,--hotlink-verify", "-o", "other"])
            .succeed()?;
        assert!(project.read("app")? == project.read("other")?);
        Ok(())
    })
}

#[test]
fn options_that_strip() -> Result<()> {
    with_each_host("strip", |project, host| {
        project.cc().args(["-O2", "-g", "-c", "app.c"]).finish()?;
        for (flag, has_symbols, has_dwarf) in
            [("-s", false, false), ("-Wl,-S", true, false), ("-Wl,-x", true, true)]
        {
            project.link(host).args([SHUFFLE, flag]).finish()?;
            let sections = section_names(&project.path("app"))?;
            assert_eq!(sections.contains(&".symtab".into()), has_symbols, "{flag}");
            assert_eq!(sections.contains(&".debug_info".into()), has_dwarf, "{flag}");
            assert!(!project.command("nm").arg("app").succeed()?.contains("frame_dummy") || flag == "-Wl,-S");
            project.expect_rewritten("app")?;
        }
        Ok(())
    })
}

#[test]
fn lld_is_not_asked_to_merge_name_indexes() -> Result<()> {
    let project = Project::new("debug-names")?;
    project.command("clang-22").args(["-O2", "-g", "-gpubnames", "-c", "app.c"]).finish()?;
    for &host in Host::ALL.iter().filter(|host| matches!(host, Host::Lld | Host::BuiltInLld)) {
        let ended = project.link(host).args([SHUFFLE, "-Wl,--debug-names"]).finish()?;
        assert_mentions(&text(&ended.stderr), &["--debug-names is turned off"]);
        project.expect_rewritten("app")?;
        let found = project.command("llvm-dwarfdump-22").args(["--find=steps", "app"]).succeed()?;
        assert_mentions(&found, &["DW_TAG_subprogram"]);
    }
    Ok(())
}

#[test]
fn build_ids() -> Result<()> {
    with_each_host("build-id", |project, host| {
        let id = |flags: &str| -> Result<Option<Vec<u8>>> {
            project.link(host).args([SHUFFLE, flags]).finish()?;
            project.expect_rewritten("app")?;
            Ok(object::File::parse(&*project.read("app")?)?.build_id()?.map(Vec::from))
        };
        assert_eq!(id("-Wl,--build-id=none")?, None);
        assert_eq!(id("-Wl,--build-id=0x01020304")?, Some(vec![1, 2, 3, 4]));
        assert_eq!(id("-Wl,--build-id=md5")?.map(|id| id.len()), Some(16));
        assert_ne!(id("-Wl,--build-id")?, id("-Wl,--build-id,--hotlink-shuffle=2")?);
        Ok(())
    })
}

#[test]
fn options_come_from_response_files_and_the_variable() -> Result<()> {
    with_each_host("response", |project, host| {
        project.write("outer.rsp", "-o 'my app'\r\n\r\n@inner.rsp")?;
        project.write("inner.rsp", "--hotlink-shuffle\r\n7\r\n")?;
        project
            .link(host)
            .arg("-Wl,@outer.rsp")
            .env("HOTLINK_FLAGS", "'--hotlink-report=a b.json'\r")
            .finish()?;
        support::read_report(&project.path("a b.json"))?;
        project.expect_rewritten("my app")?;

        project.write("loop.rsp", "@loop.rsp @loop.rsp")?;
        assert_mentions(&project.called_as("ld.lld").arg("@loop.rsp").fail()?, &["loop.rsp", "nest"]);
        Ok(())
    })
}

#[test]
fn make_reads_the_dependency_file() -> Result<()> {
    with_each_host("depfile", |project, host| {
        let profile = "a #1: $(b).fdata";
        project.write(profile, project.read("app.fdata")?)?;
        let option = format!("-Wl,--hotlink-profile={profile}");
        project.link(host).args(["-Wl,--dependency-file=app.d", &option]).finish()?;
        project.write("Makefile", "include app.d\napp:\n\t@echo relink\n")?;
        assert_mentions(&project.command("make").arg("app").succeed()?, &["up to date"]);
        for input in [profile, "app.o"] {
            assert_eq!(project.command("make").args(["-s", "-W", input, "app"]).succeed()?, "relink\n");
        }
        Ok(())
    })
}

#[test]
fn text_on_standard_output_stays_out_of_the_image() -> Result<()> {
    with_each_host("map", |project, host| {
        project.link(host).args([SHUFFLE, "-o", "quiet"]).finish()?;
        let printed = project.link(host).args([SHUFFLE, "-Wl,-v,--trace,--print-map"]).succeed()?;
        assert_mentions(&printed, &["app.o", ".text", "steps"]);
        assert!(!printed.contains('\0'));
        assert!(project.read("app")? == project.read("quiet")?);
        Ok(())
    })
}

#[test]
fn a_file_without_section_headers_is_rewritten_too() -> Result<()> {
    with_each_host("no-section-headers", |project, host| {
        project.link(host).args([SHUFFLE, "-Wl,-z,nosectionheader,--hotlink-report=report.json"]).finish()?;
        assert_eq!(section_names(&project.path("app"))?, [""; 0]);
        assert!(support::read_report(&project.path("report.json"))?["functions"]["moved"].as_u64() > Some(1));
        project.expect_answer("app")
    })
}

#[test]
fn gnu_ld_takes_abbreviated_options() -> Result<()> {
    let project = Project::new("abbreviations")?;
    project.link(Host::Gnu).args([SHUFFLE, "-Wl,--strip-a,--outp=short,--depend,short.d"]).finish()?;
    project.expect_rewritten("short")?;
    assert!(!section_names(&project.path("short"))?.contains(&".symtab".into()));
    assert!(project.read("short.d")?.starts_with(b"short:"));
    Ok(())
}

#[test]
fn lld_prints_the_dependencies_for_a_dash() -> Result<()> {
    let project = Project::new("printed-dependencies")?;
    let options = "-Wl,--dependency-file=-,--hotlink-profile=app.fdata";
    assert!(project.link(Host::Lld).arg(options).succeed()?.starts_with("app: app.fdata "));
    project.expect_rewritten("app")
}

#[test]
fn a_forgotten_value_does_not_take_one_of_the_linkers_words() -> Result<()> {
    let project = Project::new("bare-option")?;
    let object = project.read("app.o")?;
    for words in
        [["--hotlink-profile", "app.o"], ["--hotlink-report", "app.o"], ["--hotlink-instrument", "-lc"]]
    {
        assert_mentions(&project.called_as("ld").args(words).fail()?, &[words[0], "needs a value"]);
    }
    assert_eq!(project.read("app.o")?, object);
    project.link(Host::Gnu).arg("-Wl,--hotlink-profile,app.fdata,--hotlink-threads=100000").finish()?;
    project.expect_rewritten("app")
}

#[test]
fn a_host_without_relocations_is_served() -> Result<()> {
    let project = Project::new("no-relocations")?;
    for (name, is_known) in [("wild", true), ("picky-ld", false)] {
        let refusing = r#"case $* in *--emit-relocs*) echo no such option >&2; exit 1 ;; esac; exec ld "$@""#;
        project.write_script(name, refusing)?;
        let options =
            format!("-Wl,--hotlink-linker=./{name},--hotlink-profile=app.fdata,--hotlink-report=report.json");
        let messages = text(&project.link(Host::Gnu).args([&options, "-s"]).finish()?.stderr);
        assert_eq!(messages.is_empty(), is_known, "{messages}");
        assert_eq!(messages.contains("app: the linker fails when -q is added"), !is_known, "{messages}");
        assert!(support::read_report(&project.path("report.json"))?["functions"]["moved"].as_u64() > Some(1));
        project.expect_answer("app")?;
    }
    Ok(())
}

#[test]
fn link_time_optimization() -> Result<()> {
    for arch in support::ARCHES {
        let project = Project::for_arch(&format!("lto-{arch}"), arch)?;
        for (compiler, host, flag) in [("gcc", Host::Gnu, "-flto"), ("clang", Host::Lld, "-flto=thin")] {
            let mut cc = support::compiler(compiler, arch, false);
            cc.current_dir(&project.folder)
                .args(host.hosted())
                .args(["-O2", flag, "app.c", "-o", compiler, SHUFFLE]);
            cc.finish()?;
            project.expect_rewritten(compiler)?;
        }
    }
    Ok(())
}

#[test]
fn rust_lld_can_be_the_host() -> Result<()> {
    let project = Project::new("rust-lld")?;
    let libraries = project.command("rustc").args(["--print", "target-libdir"]).succeed()?;
    let linker = format!("-Wl,--hotlink-linker={}/../bin/rust-lld", libraries.trim_end());
    project.link(Host::Lld).args([SHUFFLE, &linker]).finish()?;
    assert_mentions(&project.command("readelf").args(["-p.comment", "app"]).succeed()?, &["LLD"]);
    project.expect_rewritten("app")
}

#[test]
fn mistakes_name_their_cause_and_keep_the_old_output() -> Result<()> {
    with_each_host("mistakes", |project, host| {
        project.write("app", "old")?;
        project.write("bad.fdata", "1 main 0 1 main 4 0 1\n1 main zz\n")?;
        for (option, words) in [
            ("profile=missing", &["missing", "No such file"][..]),
            ("profile=bad.fdata", &["bad.fdata:2"]),
            ("profil=app.fdata", &["'--hotlink-profile'"]),
            ("shuffle=x", &["--hotlink-shuffle", "'x'"]),
            ("linker=nowhere", &["cannot find nowhere"]),
        ] {
            assert_mentions(&project.link(host).arg(format!("-Wl,--hotlink-{option}")).fail()?, words);
            assert_eq!(project.read("app")?, b"old");
        }
        assert_mentions(&project.link(host).env("HOTLINK_FLAGS", "--shuffle=1").fail()?, &["HOTLINK_FLAGS"]);
        Ok(())
    })
}

/// `__rela_iplt_end` moves with its section, to where a new section starts.
#[test]
fn a_static_file_that_is_already_linked_verifies() -> Result<()> {
    let project = Project::new("linked-static")?;
    project.link_plainly(Host::Gnu).args(["-static", "-Wl,-q"]).finish()?;
    project.hotlink().args(["rewrite", "app", "-o", "app", "--shuffle=1", "--verify"]).finish()?;
    project.expect_rewritten("app")
}
