//! The CUDA driver behind safe calls.
//!
//! The driver is used only if the process has already loaded it, as it has when it holds a CUDA
//! tensor. A device counts as NVIDIA's if the driver knows its memory.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use ucc_sys::cuda::*;

use super::release::FreedLater;
use super::report::NOT_NVIDIA;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};

pub(crate) type IpcHandle = [u8; 64];

fn check(driver: &Cuda, function: &str, result: CUresult) -> DeviceResult {
    if result == CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = ptr::null();
    // SAFETY: the driver leaves null or a static C string in `name`.
    let name = unsafe {
        (driver.cuGetErrorName)(result, &mut name);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
    };
    Err(format!("{function} gave {}", name.unwrap_or_else(|| format!("error {result}").into())))
}

/// Calls a function of the driver. The caller vouches for the arguments.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        check($driver, stringify!($function), ($driver.$function)($($argument),*))
    };
}

/// The driver, and its number for the device that holds `address`.
fn locate(address: usize) -> DeviceResult<(&'static Cuda, c_int)> {
    let not_nvidia = || NOT_NVIDIA.to_owned();
    let driver = Cuda::resident().ok_or_else(not_nvidia)??;
    let (mut ordinal, wanted) = (-1, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    let answer = ptr::from_mut(&mut ordinal).cast();
    // SAFETY: this attribute is an int, and the driver takes any address.
    let found = unsafe { call!(driver, cuPointerGetAttribute(answer, wanted, address as _)) };
    found.ok().filter(|()| ordinal >= 0).map(|()| (driver, ordinal)).ok_or_else(not_nvidia)
}

/// Whether `address` is memory of an NVIDIA GPU. Asking never loads the driver.
pub fn is_cuda_memory(address: usize) -> bool {
    locate(address).is_ok()
}

/// A new `CUstream` of the highest priority, on the GPU that holds `address`. It is never destroyed.
pub fn create_stream(address: usize) -> Result<usize, String> {
    let (mut least, mut greatest, mut stream) = (0, 0, ptr::null_mut());
    // SAFETY: the pointers are valid for the calls.
    Gpu::at(address)?.enter(|driver| unsafe {
        call!(driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
        call!(driver, cuStreamCreateWithPriority(&mut stream, CU_STREAM_NON_BLOCKING, greatest))
    })?;
    Ok(stream.addr())
}

/// Lets this thread query events, allocate and free while any thread captures a graph, which would
/// otherwise void that capture. Gives the mode for [`restore_capture_mode`].
pub fn relax_capture_mode() -> u32 {
    restore_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
}

/// Sets this thread's capture mode, and gives the former one.
pub fn restore_capture_mode(mut mode: u32) -> u32 {
    if let Some(Ok(driver)) = Cuda::resident() {
        // SAFETY: the pointer is valid for the call, and the driver checks the value.
        unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
    }
    mode
}

/// Whether work queued on a stream now would be captured into a CUDA graph.
///
/// # Safety
///
/// `stream` must be a live `CUstream`, or null for the default one.
pub unsafe fn is_capturing(stream: usize) -> bool {
    let Some(Ok(driver)) = Cuda::resident() else { return false };
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller vouches for the stream.
    let result = unsafe { (driver.cuStreamIsCapturing)(stream as _, &mut status) };
    result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE
}

pub(super) fn address_of(memory: Buffer<'_>) -> u64 {
    memory.as_ptr().addr() as u64
}

/// Frees what `cuMemAlloc` gave.
struct DriverMemory(Gpu, u64);

impl Drop for DriverMemory {
    fn drop(&mut self) {
        // SAFETY: no host memory is involved.
        let freed = self.0.enter(|driver| unsafe { call!(driver, cuMemFree_v2(self.1)) });
        freed.unwrap_or_else(|reason| log::debug!("freeing device memory: {reason}"));
    }
}

/// One GPU, through its primary context, which PyTorch uses too.
///
/// Streams and device addresses are plain numbers here. The driver checks the addresses of counters,
/// and streams come from `Stream::native_handle` and are never destroyed.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    driver: &'static Cuda,
    context: usize,
}

impl Gpu {
    pub(crate) fn holding(memory: Buffer<'_>) -> DeviceResult<Self> {
        Self::at(memory.as_ptr().addr())
    }

    fn at(address: usize) -> DeviceResult<Self> {
        let (driver, ordinal) = locate(address)?;
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: the pointers are valid for the calls.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self { driver, context: context as usize })
    }

    pub(super) fn context(self) -> usize {
        self.context
    }

    /// Runs `body` with this GPU's context and a relaxed capture mode, and then restores the thread's.
    pub(super) fn enter<T>(
        self,
        body: impl FnOnce(&'static Cuda) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        let mode = relax_capture_mode();
        let result = self.with_context(body);
        restore_capture_mode(mode);
        result
    }

    fn with_context<T>(
        self,
        body: impl FnOnce(&'static Cuda) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        let mut before = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(self.driver, cuCtxGetCurrent(&mut before)) }?;
        if before as usize == self.context {
            return body(self.driver);
        }
        // SAFETY: this context is retained for good.
        unsafe { call!(self.driver, cuCtxSetCurrent(self.context as _)) }?;
        let result = body(self.driver);
        // SAFETY: that one was current a moment ago, or is null.
        unsafe { call!(self.driver, cuCtxSetCurrent(before)) }.and(result)
    }

    /// Memory that can be exported. It does not come from PyTorch's cache, so where that fills the
    /// device, `stream` has it emptied.
    ///
    /// # Safety
    ///
    /// The result must be kept until no stream and no peer uses the memory.
    pub(super) unsafe fn allocate(
        self,
        stream: &dyn Stream,
        bytes: usize,
    ) -> DeviceResult<Allocation> {
        let mut address = 0;
        self.enter(|driver| {
            // SAFETY: the pointer is valid for the call.
            let mut attempt = || unsafe { (driver.cuMemAlloc_v2)(&mut address, bytes) };
            let result = match attempt() {
                CUDA_ERROR_OUT_OF_MEMORY => stream.empty_cache().map(|()| attempt())?,
                result => result,
            };
            check(driver, "cuMemAlloc_v2", result)
        })?;
        let owner = Arc::new(FreedLater::new(DriverMemory(self, address)));
        // SAFETY: the owner frees the memory, and the caller keeps it for long enough.
        Ok(unsafe { Allocation::new(Buffer::new(MemoryKind::Device, address as _, bytes), owner) })
    }

    /// The handle of all of what [`Gpu::allocate`] gave.
    pub(super) fn export(self, memory: &Allocation) -> DeviceResult<IpcHandle> {
        let (mut handle, address) = (CUipcMemHandle::default(), address_of(memory.buffer()));
        // SAFETY: the pointer is valid for the call.
        self.enter(|driver| unsafe { call!(driver, cuIpcGetMemHandle(&mut handle, address)) })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub(super) fn import(self, handle: IpcHandle) -> DeviceResult<u64> {
        let reserved = handle.map(|byte| std::ffi::c_char::from_ne_bytes([byte]));
        let (handle, flags) = (CUipcMemHandle { reserved }, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        let mut address = 0;
        // SAFETY: the pointer is valid for the call.
        self.enter(|d| unsafe { call!(d, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) })?;
        Ok(address)
    }

    pub(super) fn close(self, address: u64) -> DeviceResult {
        // SAFETY: no host memory is involved.
        self.enter(|driver| unsafe { call!(driver, cuIpcCloseMemHandle(address)) })
    }

    /// Lets the GPU read and write whole pages of host memory, and gives its address for them.
    ///
    /// # Safety
    ///
    /// The pages must stay mapped until [`Gpu::unregister`].
    pub(super) unsafe fn register(self, pages: Buffer<'_>) -> DeviceResult<u64> {
        let (start, mut address) = (pages.as_ptr().cast::<c_void>(), 0);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller vouches for the pages.
        self.enter(|driver| unsafe {
            call!(driver, cuMemHostRegister_v2(start, pages.len(), flags))?;
            call!(driver, cuMemHostGetDevicePointer_v2(&mut address, start, 0))
                .inspect_err(|_| _ = call!(driver, cuMemHostUnregister(start)))
        })?;
        Ok(address)
    }

    pub(super) fn unregister(self, pages: Buffer<'_>) -> DeviceResult {
        // SAFETY: the driver only looks the address up.
        self.enter(|driver| unsafe { call!(driver, cuMemHostUnregister(pages.as_ptr().cast())) })
    }

    /// Queues a copy between addresses of the GPU.
    ///
    /// # Safety
    ///
    /// The driver would take any host address too. Both ranges must be device or registered memory
    /// that outlasts the copy.
    pub(super) unsafe fn copy(self, stream: usize, to: u64, from: u64, len: usize) -> DeviceResult {
        // SAFETY: the caller vouches for the addresses.
        self.enter(|driver| unsafe { call!(driver, cuMemcpyAsync(to, from, len, stream as _)) })
    }

    /// Holds the stream until the counter at `address` has reached `value`, modulo 2³².
    pub(super) fn wait(self, stream: usize, address: u64, value: u32) -> DeviceResult {
        let flags = CU_STREAM_WAIT_VALUE_GEQ;
        // SAFETY: see the type's description.
        self.enter(|d| unsafe {
            call!(d, cuStreamWaitValue32_v2(stream as _, address, value, flags))
        })
    }

    /// Queues a store that follows all that the stream has written.
    pub(super) fn write(self, stream: usize, address: u64, value: u32) -> DeviceResult {
        // SAFETY: see the type's description.
        self.enter(|d| unsafe { call!(d, cuStreamWriteValue32_v2(stream as _, address, value, 0)) })
    }
}
