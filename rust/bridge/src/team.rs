//! The engine's team and request, with plain arguments and no panics.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use ucc_rs::Error;
use ucc_rs::engine::{Buffer, Caller, Engine, Mode, Settings, TeamSpec};

use crate::callbacks::{Call, Rendezvous, Table};
use crate::ffi::{self, Failure, Span, Spec};
use crate::order::FutureRoot;
use crate::{convert, logger};

pub struct Team {
    team: ucc_rs::engine::Team,
    table: &'static Table,
}

/// Holds the panic's message if posting panicked.
pub struct Request(Result<ucc_rs::engine::Request, String>);

/// Turns a panic into an error. Left to cxx, it would abort the process.
pub fn contain<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        format!("internal error in ucc_rs: {}. Please report it.", text.unwrap_or("a panic"))
    })
}

/// For a caller that has no way to raise an error.
pub fn log_panic<T>(body: impl FnOnce() -> T) -> Option<T> {
    contain(body).inspect_err(|message| log::error!("{message}")).ok()
}

fn millis(count: i64) -> Duration {
    Duration::from_millis(count.try_into().unwrap_or(0))
}

pub fn check_engine(name: &str) -> Result<(), Error> {
    name.parse::<Engine>().map(drop)
}

/// Sets `failure` to the kind of the error, if there is one.
///
/// # Safety
///
/// `table` must be the address of a [`Table`] that lives for ever, and `rendezvous` must be fit
/// for [`Rendezvous::new`].
pub unsafe fn form_team(
    spec: &Spec,
    table: usize,
    rendezvous: usize,
    failure: &mut Failure,
) -> Result<Box<Team>, String> {
    // SAFETY: the caller vouches for the table.
    let table = unsafe { &*(table as *const Table) };
    // SAFETY: the caller vouches for the object, which is used only within this function.
    let store = unsafe { Rendezvous::new(table, rendezvous) };
    let form = || {
        logger::enable(Settings::from_env()?.log);
        let engine = (!spec.engine.is_empty()).then(|| spec.engine.parse());
        let spec = TeamSpec {
            name: spec.name.clone(),
            rank: spec.rank,
            size: spec.size,
            global_ranks: spec.global_ranks.clone(),
            timeout: millis(spec.timeout_ms),
            engine: engine.transpose()?,
            deterministic: spec.overrides_deterministic.then_some(spec.deterministic),
        };
        ucc_rs::engine::Team::form(spec, &store)
    };
    let team = contain(form)?.map_err(|error| {
        *failure = convert::failure(&error);
        error.to_string()
    })?;
    Ok(Box::new(Team { team, table }))
}

impl Team {
    /// A negative timeout stands for the team's.
    ///
    /// # Safety
    ///
    /// `call` must be fit for [`Call::new`].
    pub unsafe fn post(
        &self,
        name: &'static str,
        call: usize,
        timeout_ms: i64,
        blocking: bool,
        caller: ffi::Caller,
    ) -> Box<Request> {
        // SAFETY: the caller vouches for the call.
        let call = Box::new(unsafe { Call::new(self.table, call, convert::caller(caller)) });
        let timeout = (timeout_ms >= 0).then(|| millis(timeout_ms));
        let mode = if blocking { Mode::Blocking } else { Mode::Background };
        Request::of(|| self.team.post(name, call, timeout, mode))
    }

    /// # Safety
    ///
    /// `call` must be fit for [`Call::new`], and keep `data` alive.
    pub unsafe fn send(&self, data: Span, peer: usize, tag: u32, call: usize) -> Box<Request> {
        // SAFETY: the caller vouches for both.
        unsafe {
            let call = Call::new(self.table, call, Caller::Program);
            let data = Buffer::new(call.memory_kind(), data.data, data.bytes);
            Request::of(|| self.team.send(data, peer, tag, Box::new(call), Mode::Background))
        }
    }

    /// A negative peer stands for any.
    ///
    /// # Safety
    ///
    /// `call` must be fit for [`Call::new`], and keep `data` alive.
    pub unsafe fn recv(&self, data: Span, peer: i64, tag: u32, call: usize) -> Box<Request> {
        let peer = usize::try_from(peer).ok();
        // SAFETY: the caller vouches for both.
        unsafe {
            let call = Call::new(self.table, call, Caller::Program);
            let data = Buffer::new(call.memory_kind(), data.data, data.bytes);
            Request::of(|| self.team.recv(data, peer, tag, Box::new(call), Mode::Background))
        }
    }

    /// The caller is about to raise the argument's error, so a panic is only logged.
    pub fn refuse(&self, name: &'static str, caller: ffi::Caller) {
        log_panic(|| self.team.refuse_from(name, convert::caller(caller)));
    }

    pub fn future_root(&self, request: &Request) -> Result<Box<FutureRoot>, String> {
        let root = self.team.future_root(request.0.as_ref()?);
        Ok(Box::new(FutureRoot { root, table: self.table }))
    }

    pub fn set_timeout(&self, timeout_ms: i64) -> Result<(), String> {
        contain(|| self.team.set_timeout(millis(timeout_ms)))
    }

    pub fn set_name(&self, name: &str) -> Result<(), String> {
        contain(|| self.team.set_name(name))
    }

    /// The team's description as JSON.
    pub fn describe(&self) -> Result<String, String> {
        contain(|| serde_json::to_string(&self.team.describe()))?.map_err(|error| error.to_string())
    }

    pub fn failure(&self) -> Result<Failure, String> {
        contain(|| self.team.error().as_ref().map_or(Failure::None, convert::failure))
    }

    pub fn abort(&self) -> Result<(), String> {
        contain(|| self.team.abort())
    }

    pub fn drain(&self, limit_ms: i64, caller: ffi::Caller) -> Result<bool, String> {
        contain(|| self.team.drain_from(millis(limit_ms), convert::caller(caller)))
    }

    pub fn await_device(&self) -> Result<(), String> {
        contain(|| self.team.await_device())
    }

    /// Empty unless work on a device was cut short.
    pub fn void_cause(&self) -> String {
        self.team.async_error().map(Error::to_string).unwrap_or_default()
    }

    pub fn close(&self) -> Result<(), String> {
        contain(|| self.team.close())
    }
}

impl Request {
    fn of(post: impl FnOnce() -> ucc_rs::engine::Request) -> Box<Self> {
        Box::new(Self(contain(post)))
    }

    pub fn test(&self) -> Result<bool, String> {
        let request = self.0.as_ref()?;
        contain(|| request.test())
    }

    pub fn wait(&self, limit_ns: u64) -> Result<bool, String> {
        let request = self.0.as_ref()?;
        contain(|| request.wait(Duration::from_nanos(limit_ns)))
    }

    /// Empty unless the call has failed.
    pub fn error(&self) -> String {
        match self.0.as_ref().map(ucc_rs::engine::Request::outcome) {
            Ok(Some(Err(error))) => error.to_string(),
            Ok(_) => String::new(),
            Err(message) => message.clone(),
        }
    }
}
