//! The engine's team and request, with plain arguments and no panics.

use std::sync::Arc;
use std::time::Duration;

use ucc_rs::Error;
use ucc_rs::engine::{
    self, Engine, MemoryKind, Mode, Settings, Stream, TeamOptions, TeamSpec, open_teams,
};

use crate::ffi::{self, CallHandle, DeviceStream, Failure, InterruptibleStore, Message, Spec};
use crate::order::FutureRoot;
use crate::panic::{catch_panic, log_panic};
use crate::plan::ShimPlan;
use crate::stream::ShimStream;
use crate::{convert, logger};

pub struct Team(Arc<engine::Team>);

/// Holds the panic's message if posting panicked.
pub struct Request(Result<engine::Request, String>);

fn millis(count: i64) -> Duration {
    Duration::from_millis(count.try_into().unwrap_or(0))
}

/// A call's own timeout. A negative one leaves it to the team.
fn call_timeout(ms: i64) -> Option<Duration> {
    (ms >= 0).then(|| millis(ms))
}

pub fn check_engine(name: &str) -> Result<(), Error> {
    name.parse::<Engine>().map(drop)
}

/// Sets `failure` to the kind of the error, if there is one.
pub fn form_team(
    spec: &Spec,
    store: &InterruptibleStore,
    failure: &mut Failure,
) -> Result<Box<Team>, String> {
    let form = || {
        logger::enable(Settings::from_env()?.log);
        let engine = (!spec.engine.is_empty()).then(|| spec.engine.parse());
        let options = TeamOptions {
            former_ranks: spec.former_ranks.to_vec(),
            is_standalone: spec.is_standalone,
            replaces_gloo: spec.replaces_gloo,
            threads: spec.threads,
        };
        let spec = TeamSpec {
            name: spec.name.clone(),
            rank: spec.rank,
            size: spec.size,
            global_ranks: spec.global_ranks.to_vec(),
            timeout: millis(spec.timeout_ms),
            engine: engine.transpose()?,
            deterministic: spec.overrides_deterministic.then_some(spec.deterministic),
        };
        engine::Team::form_with(spec, &options, store)
    };
    let team = catch_panic(form)?.map_err(|error| {
        *failure = convert::failure(&error);
        error.to_string()
    })?;
    Ok(Box::new(Team(team.into_listed())))
}

pub fn close_open_teams(has_failed: bool, caller: ffi::Caller) -> Result<(), String> {
    catch_panic(|| engine::close_after_grace(&open_teams(), has_failed, convert::caller(caller)))
}

impl Team {
    /// A negative timeout stands for the team's.
    ///
    /// # Safety
    ///
    /// `call` must be fit for [`ShimPlan::new`].
    pub unsafe fn post(
        &self,
        call: CallHandle,
        name: &'static str,
        timeout_ms: i64,
        blocking: bool,
    ) -> Box<Request> {
        // SAFETY: the caller vouches for the call.
        let plan = unsafe { ShimPlan::new(call) };
        let timeout = call_timeout(timeout_ms);
        let mode = if blocking { Mode::Blocking } else { Mode::Background };
        Request::of(|| self.0.post(name, plan, timeout, mode))
    }

    /// See [`engine::Team::try_run`]. The error is the call's.
    ///
    /// # Safety
    ///
    /// `step` must be fit for [`convert::step`], and in host memory.
    pub unsafe fn try_run(
        &self,
        step: &ffi::Step,
        name: &'static str,
        timeout_ms: i64,
        caller: &ffi::BlockingCaller,
        finished: &mut ffi::Finished,
    ) -> Result<(), String> {
        let timeout = call_timeout(timeout_ms);
        finished.failure = Failure::Other;
        let ran = catch_panic(|| {
            // SAFETY: the caller vouches for the step.
            let step = unsafe { convert::step(step, MemoryKind::Host) }?;
            Ok::<_, String>(self.0.try_run(name, &step, timeout, Some(caller)))
        })??;
        let Some(engine::Finished { sequence, result }) = ran else { return Ok(()) };
        let failure = result.as_ref().err().map_or(Failure::None, convert::failure);
        *finished = ffi::Finished { sequence, failure };
        result.map_err(|error| error.to_string())
    }

    /// See [`engine::Team::try_send`] and [`engine::Team::try_recv`].
    ///
    /// # Safety
    ///
    /// The message's data must be live, and in host memory.
    pub unsafe fn try_message(&self, message: Message, waits: bool) -> Result<bool, String> {
        let Message { data, is_send, peer, tag } = message;
        // SAFETY: the caller vouches for the data.
        let (data, peer) = (unsafe { convert::buffer(&data, MemoryKind::Host) }, peer as usize);
        catch_panic(|| match is_send {
            true => self.0.try_send(data, peer, tag),
            false => self.0.try_recv(data, peer, tag, waits),
        })
    }

    /// # Safety
    ///
    /// `stream` must be live.
    pub unsafe fn prepare_device(&self, stream: *const DeviceStream) -> Result<bool, String> {
        // SAFETY: the caller vouches for the stream, of which this takes a reference of its own.
        let stream: Arc<dyn Stream> = Arc::new(ShimStream::new(unsafe { &*stream }));
        catch_panic(|| self.0.prepare_device(&stream))?.map_err(|error| error.to_string())
    }

    /// Posts a send or a receive. For a receive, a negative peer stands for any.
    ///
    /// # Safety
    ///
    /// `call` must be fit for [`ShimPlan::new`], and keep the message's data alive.
    pub unsafe fn post_message(&self, call: CallHandle, message: Message) -> Box<Request> {
        let Message { data, is_send, peer, tag } = message;
        // SAFETY: the caller vouches for the call and the data.
        Request::of(|| unsafe {
            let plan = ShimPlan::new(call);
            let data = convert::buffer(&data, plan.kind());
            if is_send {
                self.0.send(data, peer as usize, tag, plan, Mode::Background)
            } else {
                self.0.recv(data, usize::try_from(peer).ok(), tag, plan, Mode::Background)
            }
        })
    }

    /// The caller is about to raise the argument's error, so a panic is only logged.
    pub fn refuse(&self, name: &'static str, caller: ffi::Caller) {
        log_panic(|| self.0.refuse(name, convert::caller(caller)));
    }

    pub fn future_root(&self, request: &Request) -> Result<Box<FutureRoot>, String> {
        Ok(Box::new(FutureRoot(self.0.future_root(request.0.as_ref()?))))
    }

    pub fn finished_root(&self, sequence: u64) -> Box<FutureRoot> {
        Box::new(FutureRoot(self.0.finished_root(sequence)))
    }

    /// Zero for `None`.
    pub fn crowded_cpus(&self, threads: usize) -> usize {
        self.0.crowded_cpus(threads).unwrap_or(0)
    }

    pub fn set_timeout(&self, timeout_ms: i64) -> Result<(), String> {
        catch_panic(|| self.0.set_timeout(millis(timeout_ms)))
    }

    pub fn set_name(&self, name: &str) -> Result<(), String> {
        catch_panic(|| self.0.set_name(name))
    }

    /// The team's description as JSON.
    pub fn describe(&self) -> Result<String, String> {
        catch_panic(|| serde_json::to_string(&self.0.describe()))?
            .map_err(|error| error.to_string())
    }

    pub fn failure(&self) -> Result<Failure, String> {
        catch_panic(|| self.0.error().as_ref().map_or(Failure::None, convert::failure))
    }

    pub fn abort(&self) -> Result<(), String> {
        catch_panic(|| self.0.abort())
    }

    pub fn drain(&self, limit_ms: i64, caller: ffi::Caller) -> Result<bool, String> {
        catch_panic(|| self.0.drain(millis(limit_ms), convert::caller(caller)))
    }

    pub fn close_after_grace(&self, caller: ffi::Caller) -> Result<(), String> {
        let teams = std::slice::from_ref(&self.0);
        catch_panic(|| engine::close_after_grace(teams, false, convert::caller(caller)))
    }

    /// Empty unless work that was already queued on a device has failed.
    pub fn async_error(&self) -> String {
        self.0.async_error().map(Error::to_string).unwrap_or_default()
    }

    /// True if it was the last open team of the process.
    pub fn close(&self) -> Result<bool, String> {
        catch_panic(|| self.0.close_and_unlist())
    }
}

impl Request {
    fn of(post: impl FnOnce() -> engine::Request) -> Box<Self> {
        Box::new(Self(catch_panic(post)))
    }

    pub fn test(&self) -> Result<bool, String> {
        let request = self.0.as_ref()?;
        catch_panic(|| request.test())
    }

    pub fn start_timeout(&self) {
        self.0.iter().for_each(engine::Request::start_timeout);
    }

    pub fn wait(&self, limit_ns: u64) -> Result<bool, String> {
        let request = self.0.as_ref()?;
        catch_panic(|| request.wait(Duration::from_nanos(limit_ns)))
    }

    /// Empty unless the call has failed.
    pub fn error(&self) -> String {
        match self.0.as_ref().map(engine::Request::outcome) {
            Ok(Some(Err(error))) => error.to_string(),
            Ok(_) => String::new(),
            Err(message) => message.clone(),
        }
    }
}
