//! `hotlink profile show`.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::listing;
use crate::driver::messages::say;
use crate::profile::model::{Profile, total};
use crate::profile::names::{readable, symbol_name};
use crate::profile::{BinaryFile, Loader};

#[derive(clap::Args)]
pub struct Arguments {
    /// A profile folder or file
    profile: PathBuf,

    /// List this function, by its symbol or its demangled name, with its counts
    #[arg(long, value_name = "NAME")]
    function: Option<String>,

    /// The program that was profiled; it gives names to addresses, and instructions to a listing
    #[arg(long, value_name = "FILE", alias = "profiled-binary")]
    binary: Option<PathBuf>,

    /// How many functions to list
    #[arg(long, value_name = "COUNT", default_value = "30")]
    top: usize,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let loader = Loader { binary: arguments.binary.as_deref(), ..Loader::default() };
    let (profile, file) = loader.load([(1.0, arguments.profile.as_path())].into_iter())?;
    let text = match &arguments.function {
        None => hottest(&profile, arguments.top),
        Some(name) => {
            let functions = functions_called(&profile, name);
            ensure!(!functions.is_empty(), "{} has no function called {name}", arguments.profile.display());
            let binary = file.as_ref().map(BinaryFile::parse).transpose()?;
            let listings = functions.iter().map(|&function| listing::of(&profile, function, binary.as_ref()));
            listings.collect::<Result<Vec<_>>>()?.join("\n")
        }
    };
    text.lines().try_for_each(say)
}

fn hottest(profile: &Profile, top: usize) -> String {
    let mut weights: Vec<(u64, u32)> = profile.weights().into_iter().zip(0..).collect();
    weights.retain(|&(weight, _)| weight > 0);
    weights.sort_by_key(|&(weight, _)| Reverse(weight));
    let whole: f64 = weights.iter().map(|&(weight, _)| weight as f64).sum();
    let unit = if profile.branches.is_empty() { "samples" } else { "events" };
    let entry_counts = profile.entry_counts();
    let mut text = format!(
        "{} {unit} in {} functions\n",
        total(weights.iter().map(|&(weight, _)| weight)),
        weights.len()
    );
    text += &format!("{:>7} {unit:>14} {:>12}  function\n", "share", "calls");
    for &(weight, function) in weights.iter().take(top) {
        let calls = if profile.branches.is_empty() {
            "-".into()
        } else {
            entry_counts[function as usize].to_string()
        };
        let name = readable(&profile.functions[function as usize].name);
        text += &format!("{:>6.2}% {weight:>14} {calls:>12}  {name}\n", 100.0 * weight as f64 / whole);
    }
    text
}

fn functions_called(profile: &Profile, wanted: &str) -> Vec<u32> {
    let those = |is_wanted: &dyn Fn(&[u8]) -> bool| -> Vec<u32> {
        (0..)
            .zip(&profile.functions)
            .filter(|(_, function)| is_wanted(&function.name))
            .map(|(number, _)| number)
            .collect()
    };
    let by_symbol = those(&|name| [name, symbol_name(name)].contains(&wanted.as_bytes()));
    if !by_symbol.is_empty() {
        return by_symbol;
    }
    those(&|name| {
        readable(name).strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
    })
}
