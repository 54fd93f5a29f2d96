//! The CUDA driver's API, from `cuda.h`.
#![allow(missing_docs, non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::sync::OnceLock;

use crate::shared_object::SharedObject;

aliases! {
    CUresult = c_uint;
    CUdevice = c_int;
    CUdeviceptr = c_ulonglong;
    CUpointer_attribute = c_uint;
    CUstreamCaptureMode = c_uint;
    CUstreamCaptureStatus = c_uint;
    CUcontext = *mut c_void;
    CUstream = *mut c_void;
}

constants! {
    CUresult {
        CUDA_SUCCESS = 0,
        CUDA_ERROR_OUT_OF_MEMORY = 2,
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
    }
    CUpointer_attribute {
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    }
    CUstreamCaptureMode {
        CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    }
    CUstreamCaptureStatus {
        CU_STREAM_CAPTURE_STATUS_NONE = 0,
    }
    c_uint {
        CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
        CU_MEMHOSTREGISTER_PORTABLE = 1,
        CU_MEMHOSTREGISTER_DEVICEMAP = 2,
        CU_STREAM_NON_BLOCKING = 1,
        CU_STREAM_WAIT_VALUE_GEQ = 0,
    }
}

structs! {
    CUipcMemHandle {
        reserved: [c_char; 64],
    }
}

functions! {
    /// The functions of a loaded driver.
    Cuda;

    fn cuGetErrorName(error: CUresult, name: *mut *const c_char) -> CUresult;
    fn cuPointerGetAttribute(
        data: *mut c_void, attribute: CUpointer_attribute, pointer: CUdeviceptr,
    ) -> CUresult;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
    fn cuCtxGetCurrent(context: *mut CUcontext) -> CUresult;
    fn cuCtxSetCurrent(context: CUcontext) -> CUresult;
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) -> CUresult;
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> CUresult;
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> CUresult;
    fn cuMemAlloc_v2(pointer: *mut CUdeviceptr, bytes: usize) -> CUresult;
    fn cuMemFree_v2(pointer: CUdeviceptr) -> CUresult;
    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, pointer: CUdeviceptr) -> CUresult;
    fn cuIpcOpenMemHandle_v2(
        pointer: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint,
    ) -> CUresult;
    fn cuIpcCloseMemHandle(pointer: CUdeviceptr) -> CUresult;
    fn cuMemHostRegister_v2(start: *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
    fn cuMemHostUnregister(start: *mut c_void) -> CUresult;
    fn cuMemHostGetDevicePointer_v2(
        pointer: *mut CUdeviceptr, start: *mut c_void, flags: c_uint,
    ) -> CUresult;
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) -> CUresult;
    fn cuStreamWaitValue32_v2(
        stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint,
    ) -> CUresult;
    fn cuStreamWriteValue32_v2(
        stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint,
    ) -> CUresult;
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult;
}

impl Cuda {
    /// The driver, if the process has already loaded it. This function never loads it.
    pub fn resident() -> Option<Result<&'static Self, String>> {
        static DRIVER: OnceLock<Result<Cuda, String>> = OnceLock::new();
        if DRIVER.get().is_none() {
            let object = SharedObject::resident("libcuda.so.1")?;
            let too_old = |reason| format!("the CUDA driver is too old: {reason}");
            DRIVER.get_or_init(|| Self::bind(&object).map_err(too_old));
            object.keep();
        }
        DRIVER.get().map(|driver| driver.as_ref().map_err(String::clone))
    }
}
