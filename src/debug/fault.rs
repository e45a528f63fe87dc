//! Why some debug information stays as it is. That never fails the link.

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it is malformed: {0}")]
    Read(#[from] gimli::Error),
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("{0}")]
    Other(String),
}

pub type Result<T> = std::result::Result<T, Fault>;
