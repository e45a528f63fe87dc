//! The languages that a case can be written in, known by the file's extension.

use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    Cxx,
    Fortran,
    OCaml,
    Rust,
}

impl Language {
    /// `None` for the files that cases include, and for their libraries.
    pub fn of(source: &Path) -> Option<Language> {
        match source.file_name()?.to_str()?.split_once('.')?.1 {
            "c" => Some(Language::C),
            "cpp" => Some(Language::Cxx),
            "f90" => Some(Language::Fortran),
            "ml" => Some(Language::OCaml),
            "rs" => Some(Language::Rust),
            _ => None,
        }
    }

    /// The others have one compiler, which is installed for this machine alone.
    pub fn has_cross_compilers(self) -> bool {
        matches!(self, Language::C | Language::Cxx)
    }

    /// What opens and closes a comment line.
    pub fn comment(self) -> (&'static str, &'static str) {
        match self {
            Language::C | Language::Cxx | Language::Rust => ("//", ""),
            Language::Fortran => ("!", ""),
            Language::OCaml => ("(*", " *)"),
        }
    }
}
