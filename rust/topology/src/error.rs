//! The crate's one error.

use std::fmt::Display;

/// Bad input or a failed system call, in one line that names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl AsRef<str>) -> Self {
        Self(printable(message.as_ref()))
    }

    /// Says which file or variable was at fault.
    pub(crate) fn context(self, source: impl Display) -> Self {
        Self::new(format!("{source}: {self}"))
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}
pub(crate) use bail;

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
