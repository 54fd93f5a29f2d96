//! The crate's one error.

use std::fmt::{self, Display};

/// Bad input or a refusal by the system, in one line that names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl AsRef<str>) -> Self {
        Self(printable(message.as_ref()))
    }

    /// Says which file or variable was at fault.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self::new(format!("{place}: {self}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}
pub(crate) use refuse;

/// Text from outside, without what would break a line, steer a terminal or be illegal in XML.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "?")
}

/// The start of a text that may be megabytes long.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A value as messages show it.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", shortened(text, 60))
}
