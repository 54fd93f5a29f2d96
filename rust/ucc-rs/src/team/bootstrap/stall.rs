//! Says who has not arrived, while a team still forms.
//!
//! If a live team has all the members, the progress thread warns as it does for any call. Otherwise
//! the ranks have only the store, so they choose there which of them warns.

use std::time::Duration;

use super::io::Io;
use super::rendezvous::Rendezvous;
use super::store::{Key, decode, encode};
use crate::base::error::Result;
use crate::fault::control::Purpose;
use crate::fault::roster::Ranks;
use crate::fault::timing::{FAILURE_CHECK, STACK_TIME};
use crate::status::stall::stall_text;

/// A rank writes its number to a key that is unset, and warns if it is still there so many ticks
/// later. Trades a later warning against a second one, from a rank that is slow to write.
const ELECTION_TICKS: u32 = 5;

#[derive(Default)]
pub(super) enum Election {
    #[default]
    NotBegun,
    /// This rank wrote to this key at this time.
    Standing(String, Duration),
    Over,
}

impl<I: Io> Rendezvous<'_, I> {
    /// A wait goes on whether or not this can use the store.
    pub(super) fn report_stall(&mut self, awaited: &[usize]) {
        if self.io.is_asked_who_is_absent(self.epoch.as_deref()) {
            let absent = self.absent().unwrap_or_default();
            self.io.tell_who_is_absent(absent);
        }
        if self.io.stall_time().is_some_and(|limit| self.io.now() >= limit) {
            _ = self.elect(awaited);
        }
    }

    fn key(&self, key: Key) -> String {
        key.under(self.epoch.as_deref().unwrap_or("none"))
    }

    fn elect(&mut self, awaited: &[usize]) -> Result<(), String> {
        let (own, now) = (encode(&self.spec.rank), self.io.now());
        match std::mem::replace(&mut self.election, Election::Over) {
            Election::NotBegun => {
                let key = self.key(Key::Stall);
                if self.io.store().get(&key)?.is_none() {
                    self.io.store().set(&key, &own)?;
                    self.election = Election::Standing(key, now);
                }
            }
            Election::Standing(key, since) if now - since >= ELECTION_TICKS * self.tick() => {
                if self.io.store().get(&key)? == Some(own) {
                    self.warn(awaited);
                }
            }
            unchanged => self.election = unchanged,
        }
        Ok(())
    }

    fn warn(&mut self, awaited: &[usize]) {
        let (absent, name) = (self.absent().unwrap_or_default(), &self.spec.name);
        let who = |ranks: &[usize]| Ranks(ranks.iter().map(|&r| self.spec.global(r)).collect());
        let verdict = match (absent.len(), awaited) {
            (0, []) => format!(
                "every rank has arrived for forming group {name:?}, and one of them does not go on"
            ),
            (0, _) => format!(
                "{} still waits for {} in forming group {name:?}",
                self.identity,
                who(awaited)
            ),
            (1, _) => format!("{} has not arrived for forming group {name:?}", who(&absent)),
            _ => format!("{} have not arrived for forming group {name:?}", who(&absent)),
        };
        self.io.warn(&stall_text(self.io.now(), &verdict));
        self.io.show_stacks(&absent, Purpose::Stall);
    }

    /// At the timeout, has the `absent` ranks print their stacks before a launcher can end them. The
    /// first rank whose time is up asks them, and the others wait for that.
    pub(super) async fn await_stacks(&mut self, absent: &[usize]) {
        if !self.io.shares_a_live_team() {
            return;
        }
        let (key, end) = (self.key(Key::StacksShown), self.io.now() + STACK_TIME);
        let is_shown =
            |io: &I| io.store().get(&key).map(|set| set.map(|v| decode(&v) != Ok(false)));
        if is_shown(&self.io) == Ok(None) {
            _ = self.io.store().set(&key, &encode(&false));
            self.io.show_stacks(absent, Purpose::Timeout);
            _ = self.io.store().set(&key, &encode(&true));
        }
        while is_shown(&self.io) == Ok(Some(false)) && self.io.now() < end {
            self.io.pause(FAILURE_CHECK).await;
        }
    }
}
