//! Receives and messages that wait for each other.
//!
//! Each finds the oldest that fits it, which keeps the order within a peer and tag, and does so
//! without going through the others.

use std::collections::{BTreeMap, BTreeSet};

use super::transfer::Transfer;

/// By peer (`None` for any), tag and age.
#[derive(Default)]
pub(super) struct Receives(pub(super) BTreeMap<(Option<usize>, u32, u64), Transfer>);

impl Receives {
    pub(super) fn push(&mut self, receive: Transfer) {
        self.0.insert((receive.call.peer(), receive.call.tag(), receive.call.sequence()), receive);
    }

    pub(super) fn take(&mut self, sender: usize, tag: u32) -> Option<Transfer> {
        let oldest = |peer| self.0.range((peer, tag, 0)..=(peer, tag, u64::MAX)).next();
        let fitting = [Some(sender), None].into_iter().filter_map(oldest);
        let key = fitting.map(|(&key, _)| key).min_by_key(|&(.., sequence)| sequence)?;
        self.0.remove(&key)
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Transfer> + use<> {
        std::mem::take(&mut self.0).into_values()
    }
}

/// The contents of messages that no receive has asked for yet.
pub(super) struct Arrivals<T> {
    /// By tag, sender and age.
    contents: BTreeMap<(u32, usize, u64), T>,
    /// The same keys by tag, age and sender, for a receive from any rank.
    by_age: BTreeSet<(u32, u64, usize)>,
    count: u64,
}

impl<T> Default for Arrivals<T> {
    fn default() -> Self {
        Self { contents: BTreeMap::new(), by_age: BTreeSet::new(), count: 0 }
    }
}

impl<T> Arrivals<T> {
    pub(super) fn push(&mut self, sender: usize, tag: u32, content: T) {
        self.count += 1;
        self.contents.insert((tag, sender, self.count), content);
        self.by_age.insert((tag, self.count, sender));
    }

    /// The sender and the content.
    pub(super) fn take(&mut self, peer: Option<usize>, tag: u32) -> Option<(usize, T)> {
        let (sender, age) = match peer {
            Some(peer) => {
                let mut fitting = self.contents.range((tag, peer, 0)..=(tag, peer, u64::MAX));
                fitting.next().map(|(&(_, sender, age), _)| (sender, age))?
            }
            None => {
                let mut fitting = self.by_age.range((tag, 0, 0)..=(tag, u64::MAX, 0));
                fitting.next().map(|&(_, age, sender)| (sender, age))?
            }
        };
        self.by_age.remove(&(tag, age, sender));
        Some((sender, self.contents.remove(&(tag, sender, age))?))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.contents.is_empty()
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = (usize, T)> + use<T> {
        let contents = std::mem::take(self).contents;
        contents.into_iter().map(|((_, sender, _), content)| (sender, content))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::call::owner::NoOwner;
    use crate::fault::roster::CallName;
    use crate::memory::buffer::Buffer;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn each_side_finds_what_a_search_from_the_oldest_would(
            events in prop::collection::vec((any::<bool>(), prop::option::of(0..3usize), 0..3u32), 0..80),
        ) {
            let (mut receives, mut arrivals) = (Receives::default(), Arrivals::default());
            let mut posted = Vec::<(Option<usize>, u32, u64)>::new();
            let mut arrived = Vec::<(usize, u32, u64)>::new();
            for (sequence, (is_receive, peer, tag)) in (0..).zip(events) {
                if is_receive {
                    let at = arrived.iter().position(|a| a.1 == tag && peer.is_none_or(|p| p == a.0));
                    let expected = at.map(|at| arrived.remove(at)).map(|a| (a.0, a.2));
                    prop_assert_eq!(arrivals.take(peer, tag), expected);
                    if expected.is_none() {
                        let (call, owner) = (CallName::Recv { sequence, peer, tag }, Box::new(NoOwner(None)));
                        // SAFETY: an empty buffer has no memory.
                        receives.push(unsafe { Transfer::new(call, Buffer::EMPTY, Duration::MAX, owner, Arc::default()) });
                        posted.push((peer, tag, sequence));
                    }
                } else {
                    let sender = peer.unwrap_or(0);
                    let at = posted.iter().position(|r| r.1 == tag && r.0.is_none_or(|p| p == sender));
                    let expected = at.map(|at| posted.remove(at).2);
                    prop_assert_eq!(receives.take(sender, tag).map(|r| r.call.sequence()), expected);
                    if expected.is_none() {
                        arrivals.push(sender, tag, sequence);
                        arrived.push((sender, tag, sequence));
                    }
                }
                prop_assert_eq!(receives.0.len(), posted.len());
            }
        }
    }
}
