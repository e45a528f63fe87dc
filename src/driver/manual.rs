//! The man page and shell completions, which `scripts/install` asks for.

use std::io;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print this shell's completions instead of the man page
    shell: Option<Shell>,
}

pub fn run(arguments: &Arguments, mut command: Command) -> Result<()> {
    let out = &mut io::stdout().lock();
    if let Some(shell) = arguments.shell {
        clap_complete::generate(shell, &mut command, "hotlink", out);
        return Ok(());
    }
    // One page serves best, since the options of `rewrite` are also those of a link line.
    let page = Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    page.render_subcommands_section(out)?;
    if let Some(rewrite) = command.find_subcommand("rewrite") {
        Man::new(rewrite.clone()).render_options_section(out)?;
    }
    Ok(page.render_extra_section(out)?)
}
