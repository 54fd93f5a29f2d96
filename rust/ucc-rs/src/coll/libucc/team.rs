//! A libucc team, and the exchanges that form it.

use std::ffi::c_void;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use ucc_sys::ucc::*;
use zerocopy::{FromBytes, IntoBytes};

use super::OutOfBand;
use super::library::{Library, TEAM_IDS, check, failure};
use crate::base::error::Result;
use crate::memory::buffer::{Buffer, MemoryKind, Scratch};
use crate::progress::task::backoff;

/// Far more than it takes, unless nearly every id is used on some rank.
const ID_ATTEMPTS: usize = 200;

/// A formed team. It must not be dropped while it has a request.
pub(super) struct Team {
    pub(super) library: Arc<Library>,
    pub(super) handle: Handle<c_void>,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// libucc keeps a pointer to it.
    exchange: Arc<Exchange>,
}

/// An object of libucc's, which is touched only under its library's lock.
pub(super) struct Handle<T>(pub(super) *mut T);

// SAFETY: libucc is initialised for use from any thread.
unsafe impl<T> Send for Handle<T> {}

struct Exchange {
    size: usize,
    /// The input and output of the all-gather that libucc has asked for and not yet got.
    asked: Mutex<Option<(Buffer<'static>, Buffer<'static>)>>,
}

impl Team {
    pub(super) async fn form(library: Arc<Library>, oob: &impl OutOfBand) -> Result<Self> {
        let (ucc, rank, size) = (library.ucc, oob.rank(), oob.size());
        let id = agree_on_id(&library, oob).await?;
        // libucc refuses to destroy a team that is half formed, so an early end abandons it.
        let mut team = ManuallyDrop::new(Self {
            library,
            handle: Handle(null_mut()),
            rank,
            size,
            exchange: Arc::new(Exchange { size, asked: Mutex::new(None) }),
        });
        check(ucc, "form a team", team.post(id))?;
        let since = Instant::now();
        loop {
            let status = team.test();
            check(ucc, "form a team", status)?;
            if status == UCC_OK {
                return Ok(ManuallyDrop::into_inner(team));
            }
            let asked = *team.exchange.asked.lock();
            let Some((mine, all)) = asked else {
                backoff(since).await;
                continue;
            };
            all.write(&gather(oob, mine.to_vec()).await[..]);
            *team.exchange.asked.lock() = None;
        }
    }

    fn post(&mut self, id: u16) -> ucc_status_t {
        let params = ucc_team_params_t {
            mask: UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_ID,
            oob: ucc_oob_coll_t {
                allgather: Some(start_exchange),
                req_test: Some(test_exchange),
                req_free: Some(free_exchange),
                coll_info: Arc::as_ptr(&self.exchange).cast_mut().cast(),
                n_oob_eps: self.size as u32,
                oob_ep: self.rank as u32,
            },
            id: id.into(),
            ..Default::default()
        };
        let (ucc, mut context) = (self.library.ucc, self.library.lock());
        // SAFETY: the context is live and locked, and the exchange lives as long as the team.
        unsafe { (ucc.ucc_team_create_post)(&mut context.handle, 1, &params, &mut self.handle.0) }
    }

    fn test(&mut self) -> ucc_status_t {
        let (ucc, context) = (self.library.ucc, self.library.lock());
        // SAFETY: the context is live and locked, and the team has been posted.
        unsafe {
            (ucc.ucc_context_progress)(context.handle);
            (ucc.ucc_team_create_test)(self.handle.0)
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.library.is_inherited() {
            return;
        }
        let _context = self.library.lock();
        // SAFETY: the team is formed, has no request, and is not used again. With the transports
        // that we use, this only frees memory.
        if unsafe { (self.library.ucc.ucc_team_destroy)(self.handle.0) } != UCC_OK {
            std::mem::forget(self.library.clone());
        }
    }
}

/// Finds an id that no rank's context has used. libucc's own way mixes up teams that form at the
/// same time, and hands out ids whose old messages may still be under way.
async fn agree_on_id(library: &Library, oob: &impl OutOfBand) -> Result<u16> {
    for attempt in 0..ID_ATTEMPTS {
        let drawn = RandomState::new().hash_one(attempt) as u16;
        let draws = gather(oob, drawn.as_bytes().to_vec()).await;
        let id = u16::read_from_prefix(&draws).map_or(drawn, |(first, _)| first) % TEAM_IDS;
        let is_free = library.lock().team_ids.insert(id);
        if !gather(oob, vec![is_free.into()]).await.contains(&0) {
            return Ok(id);
        }
        if is_free {
            library.lock().team_ids.remove(&id);
        }
    }
    Err(failure("form a team", "its team ids are used up"))
}

async fn gather(oob: &impl OutOfBand, mine: Vec<u8>) -> Vec<u8> {
    let (all, mine) = (Scratch::zeroed(oob.size() * mine.len()), Scratch::new(mine));
    oob.all_gather(mine.buffer(), all.buffer()).await;
    all.buffer().to_vec()
}

unsafe extern "C" fn start_exchange(
    mine: *mut c_void,
    all: *mut c_void,
    len: usize,
    exchange: *mut c_void,
    request: *mut *mut c_void,
) -> ucc_status_t {
    // SAFETY: `exchange` is what `post` passed. libucc keeps `len` bytes at `mine`, and as many
    // for each rank at `all`, until it hears that the request is done.
    unsafe {
        let Exchange { size, asked } = &*exchange.cast();
        *asked.lock() = Some((
            Buffer::new(MemoryKind::Host, mine.cast(), len),
            Buffer::new(MemoryKind::Host, all.cast(), size * len),
        ));
        *request = exchange;
    }
    UCC_OK
}

unsafe extern "C" fn test_exchange(request: *mut c_void) -> ucc_status_t {
    // SAFETY: `start_exchange` made the request.
    let exchange: &Exchange = unsafe { &*request.cast() };
    if exchange.asked.lock().is_some() { UCC_INPROGRESS } else { UCC_OK }
}

extern "C" fn free_exchange(_request: *mut c_void) -> ucc_status_t {
    UCC_OK
}
