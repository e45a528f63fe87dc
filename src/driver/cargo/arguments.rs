//! Cargo's own options. All of them are passed on; these few also matter to hotlink.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

pub struct CargoArguments(pub Vec<OsString>);

impl CargoArguments {
    /// The values of `--name VALUE` and `--name=VALUE`, or of `-n VALUE` and `-nVALUE`.
    pub fn values(&self, option: &str) -> Vec<&OsStr> {
        let mut words = self.0.iter();
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            match word.as_bytes().strip_prefix(option.as_bytes()) {
                Some([]) => values.extend(words.next().map(OsString::as_os_str)),
                Some([b'=', value @ ..]) => values.push(OsStr::from_bytes(value)),
                Some(value) if !option.starts_with("--") => values.push(OsStr::from_bytes(value)),
                _ => {}
            }
        }
        values
    }

    /// Each use of these options, as one word.
    pub fn only(&self, options: &[&str]) -> Vec<OsString> {
        let word = |option: &str, value: &OsStr| [option.as_ref(), value].join(OsStr::new("="));
        options
            .iter()
            .flat_map(|option| self.values(option).into_iter().map(|value| word(option, value)))
            .collect()
    }

    /// All arguments but this option and its values.
    pub fn without(&self, option: &str) -> Vec<&OsString> {
        let attached = format!("{option}=");
        let is_part = |at: usize| {
            self.0[at.saturating_sub(1)..=at].iter().any(|word| word == option)
                || self.0[at].as_bytes().starts_with(attached.as_bytes())
        };
        (0..self.0.len()).filter(|&at| !is_part(at)).map(|at| &self.0[at]).collect()
    }

    pub fn is_quiet(&self) -> bool {
        self.has_flag("--quiet", b'q')
    }

    pub fn names_profile(&self) -> bool {
        self.has_flag("--release", b'r') || !self.values("--profile").is_empty()
    }

    /// From `--target`, or else from `--config build.target="…"`.
    pub fn targets(&self) -> Vec<String> {
        let named: Vec<_> =
            self.values("--target").iter().map(|triple| triple.display().to_string()).collect();
        let configured = self.values("--config").into_iter().rev().find_map(|setting| {
            let (key, value) = setting.to_str()?.split_once('=')?;
            (key.trim() == "build.target").then(|| value.trim_matches([' ', '"', '\'', '[', ']']).to_owned())
        });
        if named.is_empty() { configured.into_iter().collect() } else { named }
    }

    /// hotlink adds to some of Cargo's settings, but can read them only from the usual files and the environment.
    pub fn refuse_setting(&self, key: &str) -> Result<()> {
        for setting in self.values("--config") {
            let text = std::fs::read_to_string(setting).unwrap_or_else(|_| setting.display().to_string());
            let sets = |line: &str| line.split_once('=').is_some_and(|(name, _)| name.trim().ends_with(key));
            ensure!(
                !text.lines().any(sets),
                "--config {}: this step adds to `{key}`, so set that in .cargo/config.toml or the environment",
                setting.display()
            );
        }
        Ok(())
    }

    /// Short flags can share a word, as in `-qr`.
    fn has_flag(&self, long: &str, short: u8) -> bool {
        let is_short = |word: &OsStr| {
            let letters = word.as_bytes().strip_prefix(b"-").unwrap_or_default();
            letters.iter().take_while(|letter| b"qrv".contains(letter)).any(|&letter| letter == short)
        };
        self.0.iter().any(|word| word == long || is_short(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_spelling() {
        let line = "-pa -p b --target-dir=d -qr --message-format json --config build.target='t' -Fq";
        let arguments = CargoArguments(line.split(' ').map(OsString::from).collect());
        assert_eq!(arguments.values("-p"), ["a", "b"]);
        assert_eq!(arguments.targets(), ["t"]);
        assert!(arguments.is_quiet() && arguments.names_profile());
        assert_eq!(arguments.without("--message-format").len(), arguments.0.len() - 2);
        assert!(arguments.refuse_setting("target").is_err() && arguments.refuse_setting("runner").is_ok());
    }
}
