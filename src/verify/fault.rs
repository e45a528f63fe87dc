//! A mismatch, and the message that describes it.

use std::fmt::Write;

use super::{Both, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fault {
    at: Both<u64>,
    cause: &'static str,
    /// What led there. A wrong target shows as a difference between the places that it leads to.
    from: Option<Both<u64>>,
}

impl Fault {
    pub fn at(at: Both<u64>, cause: &'static str) -> Fault {
        Fault { at, cause, from: None }
    }

    pub fn from(self, from: Both<u64>) -> Fault {
        Fault { from: Some(from).filter(|&from| from != self.at), ..self }
    }

    /// The fault at the lowest address, so that the message does not depend on the order of the checks.
    pub fn first<T>(outcomes: Vec<Result<T, Fault>>) -> Result<Vec<T>, Fault> {
        match outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).min() {
            Some(&fault) => Err(fault),
            None => outcomes.into_iter().collect(),
        }
    }

    pub(super) fn explain(&self, subject: &Subject) -> String {
        let decoder = (subject.new_decoder)();
        let place = |address| {
            let function = subject.units.at(address).and_then(|_| subject.units.function_before(address));
            let section = subject.images.old.section_at(address).map(|section| section.name);
            function.map(|symbol| symbol.name).or(section).unwrap_or(b"the file").escape_ascii()
        };
        let show = |message: &mut String, at: Both<u64>| {
            for (label, image, address) in
                [("before", subject.images.old, at.old), ("after", subject.images.new, at.new)]
            {
                let word = image.unsigned(address, 8).filter(|_| !subject.images.old.is_code(at.old));
                let contents =
                    word.map_or_else(|| decoder.describe(image, address), |word| format!("{word:#018x}"));
                _ = write!(message, "\n  {label:6} {address:#x}: {contents}");
            }
        };
        let mut message = format!("verification failed in {}: {}", place(self.at.old), self.cause);
        show(&mut message, self.at);
        if let Some(from) = self.from {
            _ = write!(message, "\nreached from {}", place(from.old));
            show(&mut message, from);
        }
        message
    }
}
