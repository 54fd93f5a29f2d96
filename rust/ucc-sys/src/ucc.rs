//! libucc, from `ucc/api/ucc.h`.
#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

aliases! {
    ucc_status_t = c_int;
    ucc_thread_mode_t = c_uint;
    ucc_coll_sync_type_t = c_uint;
    ucc_context_type_t = c_uint;
    ucc_post_ordering_t = c_uint;
    ucc_ep_range_type_t = c_uint;
    ucc_coll_type_t = c_uint;
    ucc_reduction_op_t = c_uint;
    ucc_memory_type_t = c_uint;
    ucc_error_type_t = c_uint;
    ucc_coll_id_t = u16;
    ucc_datatype_t = u64;
    ucc_count_t = u64;
    ucc_aint_t = u64;
    ucc_lib_config_h = *mut c_void;
    ucc_lib_h = *mut c_void;
    ucc_context_config_h = *mut c_void;
    ucc_context_h = *mut c_void;
    ucc_team_h = *mut c_void;
    ucc_coll_req_h = *mut ucc_coll_req_t;
}

constants! {
    ucc_status_t {
        UCC_OK = 0,
        UCC_INPROGRESS = 1,
    }
    ucc_thread_mode_t {
        UCC_THREAD_MULTIPLE = 2,
    }
    ucc_context_type_t {
        UCC_CONTEXT_EXCLUSIVE = 0,
    }
    ucc_memory_type_t {
        UCC_MEMORY_TYPE_HOST = 0,
    }
    ucc_coll_type_t {
        UCC_COLL_TYPE_ALLGATHER = 1 << 0,
        UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
        UCC_COLL_TYPE_ALLTOALLV = 1 << 4,
        UCC_COLL_TYPE_BARRIER = 1 << 5,
        UCC_COLL_TYPE_BCAST = 1 << 6,
        UCC_COLL_TYPE_GATHER = 1 << 9,
        UCC_COLL_TYPE_REDUCE = 1 << 11,
        UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
        UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
        UCC_COLL_TYPE_SCATTERV = 1 << 15,
    }
    ucc_reduction_op_t {
        UCC_OP_SUM = 0,
        UCC_OP_PROD = 1,
        UCC_OP_MAX = 2,
        UCC_OP_MIN = 3,
        UCC_OP_BAND = 7,
        UCC_OP_BOR = 8,
        UCC_OP_BXOR = 9,
    }
    ucc_datatype_t {
        UCC_DT_INT8 = 0,
        UCC_DT_INT16 = 1 << 3,
        UCC_DT_INT32 = 2 << 3,
        UCC_DT_INT64 = 3 << 3,
        UCC_DT_UINT8 = 5 << 3,
        UCC_DT_UINT16 = 6 << 3,
        UCC_DT_UINT32 = 7 << 3,
        UCC_DT_UINT64 = 8 << 3,
        UCC_DT_FLOAT32 = 11 << 3,
        UCC_DT_FLOAT64 = 12 << 3,
    }
    u64 {
        UCC_LIB_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCC_CONTEXT_PARAM_FIELD_TYPE = 1 << 0,
        UCC_TEAM_PARAM_FIELD_OOB = 1 << 7,
        UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
        UCC_COLL_ARGS_FIELD_FLAGS = 1 << 0,
        UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
        UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER = 1 << 5,
    }
}

/// Stands for a field of `WORDS` 64-bit words that ucc_rs leaves at zero.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Unused<const WORDS: usize>([u64; WORDS]);

/// Unnamed in C.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucc_coll_buffer_union {
    pub info: ucc_coll_buffer_info_t,
    pub info_v: ucc_coll_buffer_info_v_t,
}

structs! {
    ucc_lib_params_t {
        mask: u64,
        thread_mode: ucc_thread_mode_t,
        coll_types: u64,
        reduction_types: u64,
        sync_type: ucc_coll_sync_type_t,
    }
    ucc_oob_coll_t {
        allgather: Option<
            unsafe extern "C" fn(*mut c_void, *mut c_void, usize, *mut c_void, *mut *mut c_void)
                -> ucc_status_t,
        >,
        req_test: Option<unsafe extern "C" fn(*mut c_void) -> ucc_status_t>,
        req_free: Option<unsafe extern "C" fn(*mut c_void) -> ucc_status_t>,
        coll_info: *mut c_void,
        n_oob_eps: u32,
        oob_ep: u32,
    }
    ucc_context_params_t {
        mask: u64,
        r#type: ucc_context_type_t,
        sync_type: ucc_coll_sync_type_t,
        oob: ucc_oob_coll_t,
        ctx_id: u64,
        mem_params: Unused<2>,
    }
    ucc_team_params_t {
        mask: u64,
        flags: u64,
        ordering: ucc_post_ordering_t,
        outstanding_colls: u64,
        ep: u64,
        ep_list: *mut u64,
        ep_range: ucc_ep_range_type_t,
        team_size: u64,
        sync_type: ucc_coll_sync_type_t,
        oob: ucc_oob_coll_t,
        p2p_conn: Unused<5>,
        mem_params: Unused<2>,
        ep_map: Unused<4>,
        id: u64,
    }
    ucc_coll_buffer_info_t {
        buffer: *mut c_void,
        count: ucc_count_t,
        datatype: ucc_datatype_t,
        mem_type: ucc_memory_type_t,
    }
    ucc_coll_buffer_info_v_t {
        buffer: *mut c_void,
        counts: *mut ucc_count_t,
        displacements: *mut ucc_aint_t,
        datatype: ucc_datatype_t,
        mem_type: ucc_memory_type_t,
    }
    ucc_coll_args_t {
        mask: u64,
        coll_type: ucc_coll_type_t,
        src: ucc_coll_buffer_union,
        dst: ucc_coll_buffer_union,
        op: ucc_reduction_op_t,
        flags: u64,
        root: u64,
        error_type: ucc_error_type_t,
        tag: ucc_coll_id_t,
        global_work_buffer: *mut c_void,
        cb: Unused<2>,
        timeout: f64,
        active_set: Unused<3>,
        src_memh: Unused<1>,
        dst_memh: Unused<1>,
    }
    ucc_coll_req_t {
        status: ucc_status_t,
    }
}

// Before 1.5, each rank of a small all-reduce added the terms in an order of its own.
functions! {
    /// The functions of a loaded libucc. `ucc_collective_test` is inline: read the request's status.
    Ucc, version from ucc_get_version, at least (1, 5);

    fn ucc_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint);
    fn ucc_lib_config_read(
        env_prefix: *const c_char, filename: *const c_char, config: *mut ucc_lib_config_h,
    ) -> ucc_status_t;
    fn ucc_lib_config_release(config: ucc_lib_config_h);
    fn ucc_init_version(
        major: c_uint, minor: c_uint, params: *const ucc_lib_params_t, config: ucc_lib_config_h,
        lib: *mut ucc_lib_h,
    ) -> ucc_status_t;
    fn ucc_finalize(lib: ucc_lib_h) -> ucc_status_t;
    fn ucc_context_config_read(
        lib: ucc_lib_h, filename: *const c_char, config: *mut ucc_context_config_h,
    ) -> ucc_status_t;
    fn ucc_context_config_modify(
        config: ucc_context_config_h, component: *const c_char, name: *const c_char,
        value: *const c_char,
    ) -> ucc_status_t;
    fn ucc_context_config_release(config: ucc_context_config_h);
    fn ucc_context_create(
        lib: ucc_lib_h, params: *const ucc_context_params_t, config: ucc_context_config_h,
        context: *mut ucc_context_h,
    ) -> ucc_status_t;
    fn ucc_context_progress(context: ucc_context_h) -> ucc_status_t;
    fn ucc_context_destroy(context: ucc_context_h) -> ucc_status_t;
    fn ucc_team_create_post(
        contexts: *mut ucc_context_h, count: u32, params: *const ucc_team_params_t,
        team: *mut ucc_team_h,
    ) -> ucc_status_t;
    fn ucc_team_create_test(team: ucc_team_h) -> ucc_status_t;
    fn ucc_team_destroy(team: ucc_team_h) -> ucc_status_t;
    fn ucc_collective_init(
        args: *mut ucc_coll_args_t, request: *mut ucc_coll_req_h, team: ucc_team_h,
    ) -> ucc_status_t;
    fn ucc_collective_post(request: ucc_coll_req_h) -> ucc_status_t;
    fn ucc_collective_finalize(request: ucc_coll_req_h) -> ucc_status_t;
    fn ucc_status_string(status: ucc_status_t) -> *const c_char;
}
