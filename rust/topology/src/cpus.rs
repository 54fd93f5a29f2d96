//! Sets of CPU or NUMA node ids, in the kernel's two notations.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, bail, quoted};

/// Linux cannot be built for more.
pub(crate) const MAX_CPUS: u32 = 8192;

/// A set of ids. It parses from and shows as a list, such as `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CpuSet(BTreeSet<u32>);

impl CpuSet {
    /// Parses hexadecimal words of 32 bits, highest first. hwloc leaves a word of zeros empty.
    pub(crate) fn from_mask(text: &str) -> Result<Self, Error> {
        let mut set = Self::default();
        for (nth, word) in text.trim().rsplit(',').enumerate() {
            let bits = match word.strip_prefix("0x").unwrap_or(word) {
                // hwloc's "and all higher ones", which are CPUs that do not exist.
                "" | "f...f" => Some(0),
                digits => u32::from_str_radix(digits, 16).ok(),
            };
            match bits {
                Some(0) => {}
                Some(bits) if nth < MAX_CPUS as usize / 32 => {
                    let ones = (0..32).filter(|bit| bits >> bit & 1 == 1);
                    set.extend(ones.map(|bit| nth as u32 * 32 + bit));
                }
                Some(_) => bail!("the CPU mask {} has more than {MAX_CPUS} bits", quoted(text)),
                None => bail!("bad CPU mask {}: expected hexadecimal words", quoted(text)),
            }
        }
        Ok(set)
    }

    /// The ids that are in both sets.
    pub fn and(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// The ids that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// The ids, in ascending order.
    pub fn ids(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().copied()
    }

    /// The ids that are in any of `sets`.
    pub fn union_of<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        sets.into_iter().flat_map(Self::ids).collect()
    }

    /// `rank 3` or `ranks 0-2,5`.
    pub(crate) fn named(&self, noun: &str) -> String {
        format!("{noun}{} {self}", if self.len() == 1 { "" } else { "s" })
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    /// Also takes `taskset`'s strides (`0-6:2`), and spaces between ids, as `topo` prints them.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why: String| Error::new(format!("bad CPU list {}: {why}", quoted(text)));
        let mut set = Self::default();
        let parts = text.split(',').filter(|_| !text.trim().is_empty());
        for part in parts.flat_map(|part| part.trim().split(' ')) {
            let number = |digits: &str| match digits.parse::<u32>() {
                _ if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                    Err(bad("expected ids and ranges, such as 0-3,8".into()))
                }
                Ok(id) if id < MAX_CPUS => Ok(id),
                _ => Err(bad(format!("ids end at {}", MAX_CPUS - 1))),
            };
            let (range, stride) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, stride) = (number(first)?, number(last)?, number(stride)?);
            if first > last || stride == 0 {
                return Err(bad(format!("the range {} does not go up", quoted(part))));
            }
            set.extend((first..=last).step_by(stride as usize));
        }
        Ok(set)
    }
}

impl Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids = Vec::from_iter(self.ids());
        let runs = ids.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&Vec::from_iter(runs).join(","))
    }
}

impl Deref for CpuSet {
    type Target = BTreeSet<u32>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl Extend<u32> for CpuSet {
    fn extend<I: IntoIterator<Item = u32>>(&mut self, ids: I) {
        self.0.extend(ids);
    }
}
