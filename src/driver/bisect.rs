//! `hotlink bisect`: finds the functions whose rewrite makes a test fail.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use regex::bytes::{Regex, RegexBuilder};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{files, rewrite};
use crate::Options;

#[derive(clap::Args)]
pub struct Arguments {
    /// An executable or shared object, linked with -Wl,-q
    file: PathBuf,

    /// Where the test expects the file to try [default: a temporary name beside FILE]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,

    #[command(flatten)]
    options: Options,

    /// A command that fails for a bad file. The file to try stands in for {} and for FILE; with neither
    /// and no --output, it is the last argument
    #[arg(last = true, required = true)]
    test: Vec<OsString>,
}

struct Bisection<'a> {
    arguments: &'a Arguments,
    image: &'a [u8],
    candidate: &'a Path,
    /// A wrong rewrite often hangs.
    time_limit: Duration,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let file = &arguments.file;
    let image = files::map(file)?;
    // Beside the original, libraries are still found through $ORIGIN.
    let temporary =
        tempfile::Builder::new().prefix(".bisect").tempfile_in(files::folder_of(file))?.into_temp_path();
    let candidate = std::path::absolute(arguments.output.as_deref().unwrap_or(&temporary))?;
    ensure!(
        candidate.canonicalize().ok() != file.canonicalize().ok(),
        "--output would overwrite FILE; pass a copy as FILE"
    );
    let mut bisection =
        Bisection { arguments, image: &image, candidate: &candidate, time_limit: Duration::MAX };

    let start = Instant::now();
    ensure!(
        bisection.passes(&image)?,
        "the test fails for {} as it is, so there is nothing to find",
        file.display()
    );
    bisection.time_limit = start.elapsed() * 20 + Duration::from_secs(5);

    let (rewritten, report) = rewrite::with_report(file, &image, &arguments.options)?;
    ensure!(
        !bisection.passes(&rewritten.image)?,
        "the test passes after the rewrite, so there is nothing to find"
    );
    let moved = report["moved"].as_array().into_iter().flatten();
    let mut suspects: Vec<_> = moved.filter_map(|function| function["name"].as_str()).collect();
    suspects.sort_unstable();
    suspects.dedup();

    let culprits = bisection.find_culprits(suspects)?;
    eprintln!("The test passes when hotlink leaves {} alone:", culprits.join(" and "));
    println!("--hotlink-skip={}", shlex::try_quote(&exactly(&culprits))?);
    Ok(())
}

impl Bisection<'_> {
    fn find_culprits<'n>(&self, mut suspects: Vec<&'n str>) -> Result<Vec<&'n str>> {
        ensure!(
            self.passes_skipping(&suspects)?,
            "the test fails even when no function moves; please report it"
        );
        let mut culprits = Vec::new();
        loop {
            // The test passes when the first `good` suspects move, and fails when the first `bad` do.
            let (mut good, mut bad) = (0, suspects.len());
            ensure!(bad > 0, "the test does not always give the same result for the same file");
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                let _progress = rewrite::spinner(format!("{} suspects left", bad - good));
                let passes = self.passes_skipping(&[&suspects[middle..], &culprits].concat())?;
                *(if passes { &mut good } else { &mut bad }) = middle;
            }
            culprits.push(suspects.remove(good));
            if self.passes_skipping(&culprits)? {
                return Ok(culprits);
            }
        }
    }

    fn passes_skipping(&self, names: &[&str]) -> Result<bool> {
        let mut options = Options { require: None, report: None, ..self.arguments.options.clone() };
        options.skip.push(matcher(names)?);
        self.passes(&rewrite::in_memory(&self.arguments.file, self.image, &options)?.image)
    }

    fn passes(&self, image: &[u8]) -> Result<bool> {
        files::replace(self.candidate, image, files::EXECUTABLE)?;
        let words = self.test_words();
        let mut test = Command::new(&words[0]);
        test.args(&words[1..])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        let mut child = test.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        let group = Pid::from_child(&child);
        let (sender, ended) = mpsc::channel();
        thread::spawn(move || sender.send(child.wait()));
        if let Ok(status) = ended.recv_timeout(self.time_limit) {
            return Ok(status?.success());
        }
        // It may have ended in this very moment.
        let _ = kill_process_group(group, Signal::KILL);
        Ok(false)
    }

    fn test_words(&self) -> Vec<OsString> {
        let Arguments { file, test, output, .. } = self.arguments;
        let candidate = self.candidate.as_os_str();
        let placeholder = Regex::new(r"\{\}").expect("a valid pattern");
        let substitute = |word: &OsString| match Path::new(word).canonicalize() {
            Ok(path) if file.canonicalize().is_ok_and(|file| file == path) => candidate.into(),
            _ => {
                let replacement = regex::bytes::NoExpand(candidate.as_bytes());
                OsString::from_vec(placeholder.replace_all(word.as_bytes(), replacement).into())
            }
        };
        let mut words: Vec<_> = test.iter().map(substitute).collect();
        if words == *test && output.is_none() {
            words.push(OsStr::to_owned(candidate));
        }
        words
    }
}

fn exactly(names: &[&str]) -> String {
    format!("^({})$", names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|"))
}

fn matcher(names: &[&str]) -> Result<Regex> {
    // The default limit is too small for all the names of a large program.
    Ok(RegexBuilder::new(&exactly(names)).size_limit(usize::MAX).build()?)
}
