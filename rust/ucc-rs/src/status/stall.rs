//! Decides which rank warns of a stall, so that a job prints one warning.
//!
//! Ranks whose waits have stalled take turns to start a survey, and it reaches most of them before
//! their turn. That begins a *round*: each rank tells which of its waits have stalled since the last
//! one, and starts no survey for those. Ranks that started at the same moment see each other in the
//! answers, and the lowest warns.

use std::time::{Duration, Instant};

use super::causes::Cause;
use super::job::Job;
use super::report::{Member, Stall, Wait};
use crate::base::id::ProcessId;
use crate::fault::timing::{QUERY_TIME, TURN_TIME};

/// One rank's rounds on one team.
#[derive(Default)]
pub(crate) struct Rounds {
    latest: Option<Instant>,
    before: Option<Instant>,
    /// Whether this rank has started a survey in the latest round.
    pub(crate) is_surveying: bool,
}

impl Rounds {
    /// Whether `rank` of `size` must start a survey because of `wait`.
    pub(crate) fn is_turn(&self, wait: &Wait, (rank, size): (usize, usize), now: Instant) -> bool {
        // Each turn has four times the ranks of the one before, evenly spread.
        let turn = (size.ilog(4) + 1).saturating_sub(rank.trailing_zeros() / 2) * TURN_TIME;
        let is_pause_over = self.latest.is_none_or(|at| now - at >= 2 * QUERY_TIME + turn);
        self.is_unseen(wait, now) && wait.overdue() >= Some(turn) && is_pause_over
    }

    /// Whether it has stalled since the latest round.
    pub(crate) fn is_unseen(&self, wait: &Wait, now: Instant) -> bool {
        wait.overdue().is_some() && !had_stalled(wait, self.latest, now)
    }

    /// This rank starts a survey.
    pub(crate) fn start(&mut self, now: Instant) {
        self.join(now);
        self.is_surveying = true;
    }

    /// A survey has reached this rank.
    pub(crate) fn join(&mut self, now: Instant) {
        if self.latest.is_none_or(|at| now - at >= QUERY_TIME) {
            *self = Self { latest: Some(now), before: self.latest, is_surveying: false };
        }
    }

    /// What this round says of a wait.
    pub(crate) fn mark(&self, wait: &mut Wait, now: Instant) {
        let stall = if had_stalled(wait, self.before, now) { Stall::Known } else { Stall::New };
        wait.stall = had_stalled(wait, self.latest, now).then_some(stall);
    }
}

fn had_stalled(wait: &Wait, at: Option<Instant>, now: Instant) -> bool {
    wait.overdue().zip(at).is_some_and(|(overdue, at)| overdue >= now - at)
}

/// A warning, and the processes that it blames.
pub(crate) struct Warning {
    pub(crate) text: String,
    pub(crate) culprits: Vec<ProcessId>,
}

/// What the rank `own` has to say, after its survey has found `members`.
pub(crate) fn warning(members: &[Member], own: usize) -> Option<Warning> {
    let is_surveying = |member: &Member| member.report().is_some_and(|report| report.is_surveying);
    if members[..own].iter().any(is_surveying) {
        return None;
    }
    let job = Job::new(members);
    let causes = Vec::from_iter(job.causes().into_iter().filter(|cause| cause.is_new_stall));
    let longest = causes.iter().map(|cause| cause.longest_wait).max()?;
    let text = stall_text(longest, &Cause::verdict(&causes));
    Some(Warning { text, culprits: job.culprits(&causes) })
}

pub(crate) fn stall_text(waited: Duration, verdict: &str) -> String {
    format!(
        "stalled for {:.0} s: {verdict}. The job goes on. `ucc-rs status` shows more, and \
         UCC_RS_STALL_WARNING sets this time.",
        waited.as_secs_f64()
    )
}
