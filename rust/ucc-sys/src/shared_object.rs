//! One loaded library: its functions, its version and its file.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Dropping it unloads the library, unless something else holds it.
pub(crate) struct SharedObject(Library);

impl SharedObject {
    /// A bare file name is left to the system's loader to find.
    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: only UCX and libucc are opened, whose initialisers have no preconditions.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        library.map(Self).map_err(|error| {
            let cause = error.source().unwrap_or(&error).to_string();
            let repeated = format!("{}: ", path.display());
            cause.strip_prefix(&repeated).unwrap_or(&cause).to_owned()
        })
    }

    /// The library of that name, if the process has loaded it.
    pub(crate) fn resident(name: &str) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD no initialiser runs.
        unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok().map(Self)
    }

    /// Keeps the library loaded until the process ends.
    pub(crate) fn keep(self) {
        std::mem::forget(self);
    }

    /// # Safety
    /// `F` must be a pointer type that fits the function, and not be called after unloading.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("it lacks the function {name}"))
    }

    /// The file that defines the function `name`.
    pub(crate) fn file_of(&self, name: &str) -> Result<PathBuf, String> {
        // SAFETY: the address is never called.
        let address = unsafe { self.function::<*const c_void>(name) }?;
        // SAFETY: Dl_info is four raw pointers. dladdr fills it with strings that live as long as
        // the library, and the name is copied at once.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(address, &mut info) == 0 || info.dli_fname.is_null() {
                return Err(format!("no file defines its function {name}"));
            }
            let file = Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()));
            Ok(file.components().collect())
        }
    }

    /// The library's file and version, if that is `oldest` or a later one of the same major number.
    pub(crate) fn identify(
        &self,
        get_version: &str,
        oldest: (u32, u32),
    ) -> Result<(PathBuf, (u32, u32, u32)), String> {
        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: both libraries have had this signature since their first release.
        unsafe { self.function::<GetVersion>(get_version)?(&mut major, &mut minor, &mut release) };
        if major != oldest.0 || minor < oldest.1 {
            return Err(format!(
                "it is version {major}.{minor}.{release}, and {0}.{1} or a later {0}.x is needed",
                oldest.0, oldest.1
            ));
        }
        Ok((self.file_of(get_version)?, (major, minor, release)))
    }
}
