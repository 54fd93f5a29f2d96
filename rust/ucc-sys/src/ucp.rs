//! UCX's protocol layer, from `ucp/api/ucp.h`.
#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libc::{FILE, sockaddr, sockaddr_storage, socklen_t};

pub type ucp_config_t = c_void;
pub type ucp_address_t = c_void;

aliases! {
    ucs_status_t = i8;
    ucs_status_ptr_t = *mut c_void;
    ucs_thread_mode_t = c_uint;
    ucs_memory_type_t = c_uint;
    ucp_err_handling_mode_t = c_uint;
    ucp_tag_t = u64;
    ucp_datatype_t = u64;
    ucp_context_h = *mut c_void;
    ucp_worker_h = *mut c_void;
    ucp_ep_h = *mut c_void;
    ucp_mem_h = *mut c_void;
    ucp_conn_request_h = *mut c_void;
    ucp_tag_message_h = *mut c_void;
    ucp_request_init_callback_t = Option<unsafe extern "C" fn(*mut c_void)>;
    ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(*mut c_void)>;
    ucp_err_handler_cb_t = Option<unsafe extern "C" fn(*mut c_void, ucp_ep_h, ucs_status_t)>;
    ucp_send_nbx_callback_t = Option<unsafe extern "C" fn(*mut c_void, ucs_status_t, *mut c_void)>;
    ucp_tag_recv_nbx_callback_t = Option<
        unsafe extern "C" fn(*mut c_void, ucs_status_t, *const ucp_tag_recv_info_t, *mut c_void),
    >;
}

constants! {
    ucs_status_t {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_BUSY = -15,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_LAST = -100,
    }
    ucs_thread_mode_t {
        UCS_THREAD_MODE_SERIALIZED = 1,
    }
    ucs_memory_type_t {
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
    }
    ucp_err_handling_mode_t {
        UCP_ERR_HANDLING_MODE_PEER = 1,
    }
    u64 {
        UCP_PARAM_FIELD_FEATURES = 1 << 0,
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
        UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    }
    u32 {
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    }
}

/// Unnamed in C.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_cb_union {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
}

/// Unnamed in C.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_recv_info_union {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}

structs! {
    ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: ucs_thread_mode_t,
        memory_types: u64,
        name: [c_char; 32],
        device_counter_size: usize,
    }
    ucs_cpu_set_t {
        ucs_bits: [c_ulong; 16],
    }
    ucs_sock_addr_t {
        addr: *const sockaddr,
        addrlen: socklen_t,
    }
    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: ucp_request_init_callback_t,
        request_cleanup: ucp_request_cleanup_callback_t,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
        node_local_id: usize,
    }
    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        cpu_mask: ucs_cpu_set_t,
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        address_flags: u32,
        address: *mut ucp_address_t,
        address_length: usize,
        max_am_header: usize,
        name: [c_char; 32],
        max_debug_string: usize,
    }
    ucp_err_handler_t {
        cb: ucp_err_handler_cb_t,
        arg: *mut c_void,
    }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const ucp_address_t,
        err_mode: ucp_err_handling_mode_t,
        err_handler: ucp_err_handler_t,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: ucp_conn_request_h,
        name: *const c_char,
        local_sockaddr: ucs_sock_addr_t,
    }
    ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: c_uint,
        entry_size: usize,
    }
    ucp_ep_attr_t {
        field_mask: u64,
        name: [c_char; 32],
        local_sockaddr: sockaddr_storage,
        remote_sockaddr: sockaddr_storage,
        transports: ucp_transports_t,
        user_data: *mut c_void,
    }
    ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void>,
        start_unpack: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void>,
        packed_size: Option<unsafe extern "C" fn(*mut c_void) -> usize>,
        pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize>,
        unpack: Option<
            unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> ucs_status_t,
        >,
        finish: Option<unsafe extern "C" fn(*mut c_void)>,
    }
    ucp_tag_recv_info_t {
        sender_tag: ucp_tag_t,
        length: usize,
    }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: ucp_request_cb_union,
        datatype: ucp_datatype_t,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: ucs_memory_type_t,
        recv_info: ucp_recv_info_union,
        memh: ucp_mem_h,
        remote_datatype: ucp_datatype_t,
        remote: *const c_void,
        remote_count: usize,
    }
}

/// The C macro `UCS_PTR_STATUS`: `UCS_INPROGRESS` for a request, else the status that it encodes.
pub fn ucs_ptr_status(pointer: ucs_status_ptr_t) -> ucs_status_t {
    match ucs_status_t::try_from(pointer.addr().cast_signed()) {
        Ok(status @ UCS_ERR_LAST..=UCS_OK) => status,
        _ => UCS_INPROGRESS,
    }
}

// `ucp_ep_query` has reported transports since 1.14; everything else here is older.
functions! {
    /// The functions of a loaded libucp.
    Ucp, version from ucp_get_version, at least (1, 14);

    fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint);
    fn ucp_config_read(
        env_prefix: *const c_char, filename: *const c_char, config: *mut *mut ucp_config_t,
    ) -> ucs_status_t;
    fn ucp_config_modify(
        config: *mut ucp_config_t, name: *const c_char, value: *const c_char,
    ) -> ucs_status_t;
    fn ucp_config_release(config: *mut ucp_config_t);
    fn ucp_init_version(
        major: c_uint, minor: c_uint, params: *const ucp_params_t, config: *const ucp_config_t,
        context: *mut ucp_context_h,
    ) -> ucs_status_t;
    fn ucp_cleanup(context: ucp_context_h);
    fn ucp_context_query(context: ucp_context_h, attr: *mut ucp_context_attr_t) -> ucs_status_t;
    fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE);
    fn ucp_worker_create(
        context: ucp_context_h, params: *const ucp_worker_params_t, worker: *mut ucp_worker_h,
    ) -> ucs_status_t;
    fn ucp_worker_destroy(worker: ucp_worker_h);
    fn ucp_worker_query(worker: ucp_worker_h, attr: *mut ucp_worker_attr_t) -> ucs_status_t;
    fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t);
    fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t;
    fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t;
    fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint;
    fn ucp_ep_create(
        worker: ucp_worker_h, params: *const ucp_ep_params_t, ep: *mut ucp_ep_h,
    ) -> ucs_status_t;
    fn ucp_ep_close_nbx(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t;
    fn ucp_dt_create_generic(
        ops: *const ucp_generic_dt_ops_t, context: *mut c_void, datatype: *mut ucp_datatype_t,
    ) -> ucs_status_t;
    fn ucp_tag_send_nbx(
        ep: ucp_ep_h, buffer: *const c_void, count: usize, tag: ucp_tag_t,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_send_sync_nbx(
        ep: ucp_ep_h, buffer: *const c_void, count: usize, tag: ucp_tag_t,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_recv_nbx(
        worker: ucp_worker_h, buffer: *mut c_void, count: usize, tag: ucp_tag_t,
        tag_mask: ucp_tag_t, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_probe_nb(
        worker: ucp_worker_h, tag: ucp_tag_t, tag_mask: ucp_tag_t, remove: c_int,
        info: *mut ucp_tag_recv_info_t,
    ) -> ucp_tag_message_h;
    fn ucp_tag_msg_recv_nbx(
        worker: ucp_worker_h, buffer: *mut c_void, count: usize, message: ucp_tag_message_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_recv_request_test(
        request: *mut c_void, info: *mut ucp_tag_recv_info_t,
    ) -> ucs_status_t;
    fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t;
    fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void);
    fn ucp_request_free(request: *mut c_void);
    fn ucs_status_string(status: ucs_status_t) -> *const c_char;
}
