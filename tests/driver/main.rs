//! The programs and the C ABI, as their users meet them.

mod bisect;
mod bolt_scripts;
mod build_systems;
mod cargo_projects;
mod embedding;
mod header;
mod hostile;
mod html_report;
mod installed;
mod links;
mod maps;
mod nothing_lost;
mod old_code;
mod output_names;
mod plain_links;
mod project;
#[path = "../support/mod.rs"]
mod support;
mod whole_builds;
