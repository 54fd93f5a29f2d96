//! Every timer of failure handling. `docs/errors.md` gives users the delays that follow from them.

use std::time::Duration;

/// The progress thread's longest sleep. Trades its idle cost against how late any timer fires.
pub(crate) const PROGRESS_TICK: Duration = Duration::from_millis(100);

/// The GPU watchdog's sleep. Trades its idle cost against how long a stream stays stuck.
pub(crate) const WATCHDOG_TICK: Duration = Duration::from_millis(25);

/// How long GPU memory is kept for a peer that has it open and has hung up. One that has only left
/// its last group closes it once its device is idle, and a dead one never does.
pub(crate) const IPC_CLOSE_GRACE: Duration = Duration::from_secs(10);

/// How often a queue that may be long is searched for a call that must end. Trades the cost of the
/// search, for a thread that spins, against a later error.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// How long a declined send waits to hear that its peer is leaving because of another rank's fault,
/// since control messages and frames take different paths. Trades a later error against blaming a
/// rank that only saw the fault.
pub(super) const DECLINE_DELAY: Duration = Duration::from_millis(200);

/// How long indirect evidence of a loss is held back. A broken connection or a relayed fault may
/// overtake the rank's last data, or its word that it left in good order. Trades a later error
/// against failing a call that would have completed.
pub(super) const SUSPICION_TIME: Duration = Duration::from_millis(300);

/// How long a call stays blocked once a fault is known, if it cannot be sure of hearing from the
/// ranks that it needs: a rank of another host may have left before this one connected to it.
/// Trades a later error against failing a slow call.
pub(super) const AFTER_FAULT_TIME: Duration = Duration::from_secs(1);

/// How long an error of libucc is held back. It can fail on a broken connection before the team
/// knows whose that was. Trades a later error against one that names no rank.
pub(super) const DEFERRED_ERROR_TIME: Duration = Duration::from_millis(1500);

/// How long members get to answer a status query. Their progress threads answer, so a busy rank is
/// in time. Trades a later timeout error against calling a starved rank stopped.
pub(crate) const ANSWER_TIME: Duration = Duration::from_millis(500);

/// Replaces [`ANSWER_TIME`] while all missing ranks are themselves waiting. Their own timeouts are
/// probably about to find the cause, which they then report.
pub(crate) const CHAIN_TIME: Duration = Duration::from_millis(1500);

/// The longest that a status query takes, with its verdict's way to the other ranks. Answers that
/// are older are stale. Hosts beyond the [`FIRST_HOSTS`] wait this long before they ask.
pub(crate) const QUERY_TIME: Duration = Duration::from_secs(2);

/// How many hosts send a status query as soon as their time is up. Every member answers each query,
/// so this trades messages against the chance that none of these hosts is waiting.
pub(super) const FIRST_HOSTS: usize = 4;

/// The most ranks of other hosts that a rank asks itself at one time. With more, the leaders relay
/// its query first. Trades connections against how many silent ranks an error can name.
pub(super) const MOST_ASKED: usize = 32;

/// After this long with no new answer through the leaders, a rank asks the silent ones itself.
/// Trades a later timeout error against connecting to ranks whose answers are under way.
pub(super) const RELAY_TIME: Duration = Duration::from_millis(100);

/// In a large team, the time between the turns of hosts that nobody has asked, as behind a partition.
/// Trades a later error against queries that start before they can hear of an earlier one.
pub(crate) const TURN_TIME: Duration = Duration::from_millis(150);

/// How long a rank waits for the GIL, to read its Python stacks. Trades a later timeout error against
/// giving up on a thread that holds it through one long call.
pub(crate) const GIL_TIME: Duration = Duration::from_secs(1);

/// How long the rank that has asked for them waits.
pub(crate) const STACK_TIME: Duration = Duration::from_millis(1200);

/// How long a closing rank waits to hear that other hosts have all that it sent. Trades a slow exit
/// beside a stopped rank against losing a completed send in an outage.
pub(super) const LEAVE_ACK_TIME: Duration = Duration::from_secs(1);

/// How long pending calls get when a process exits, or drops a `Group`, without shutting down.
/// Trades a prompt exit against delivering a last send to a slow receiver.
pub(crate) const EXIT_GRACE: Duration = Duration::from_secs(2);

/// The same for a program that ends by an exception or Ctrl-C, which its peers should soon hear of.
pub(crate) const FAILED_EXIT_GRACE: Duration = Duration::from_millis(200);

/// How often a rank that waits for a team to form asks the store whether another has given up.
pub(crate) const FAILURE_CHECK: Duration = Duration::from_millis(100);

/// How long a rank's failure on another team explains its leaving this one. Trades blaming a rank
/// that only cleans up slowly against citing a failure from which the job has recovered.
pub(super) const OTHER_FAILURE_TIME: Duration = Duration::from_secs(60);

const _: () = {
    let tick = PROGRESS_TICK.as_millis();
    // A loss must count before the timers that wait for one run out.
    assert!(SUSPICION_TIME.as_millis() + tick < AFTER_FAULT_TIME.as_millis());
    assert!(SUSPICION_TIME.as_millis() + tick < DEFERRED_ERROR_TIME.as_millis());
    assert!(GIL_TIME.as_millis() + tick < STACK_TIME.as_millis());
    // A missing rank's own query must end within a chain's wait, and that within a query's life.
    assert!(ANSWER_TIME.as_millis() + tick < CHAIN_TIME.as_millis());
    assert!(CHAIN_TIME.as_millis() + tick + SUSPICION_TIME.as_millis() < QUERY_TIME.as_millis());
};
