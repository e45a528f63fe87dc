//! A difference between the two images that the rewrite cannot account for.

use super::both::Both;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mismatch {
    pub at: Both<u64>,
    pub cause: &'static str,
    /// What led there. A wrong target shows as a difference between the places that it leads to.
    pub from: Option<Both<u64>>,
}

impl Mismatch {
    pub fn at(at: Both<u64>, cause: &'static str) -> Mismatch {
        Mismatch { at, cause, from: None }
    }

    pub fn from(self, from: Both<u64>) -> Mismatch {
        Mismatch { from: Some(from).filter(|&from| from != self.at), ..self }
    }

    /// The mismatch at the lowest address, so that the message does not depend on the order of the checks.
    pub fn first<T>(outcomes: Vec<Result<T, Mismatch>>) -> Result<Vec<T>, Mismatch> {
        match outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).min() {
            Some(&mismatch) => Err(mismatch),
            None => outcomes.into_iter().collect(),
        }
    }
}
