//! What the kernel has counted, as proof of the route that data took.

use std::fs;

/// The most payload in one packet of the machine's devices.
const MTU: usize = 4096;

/// A first call also makes the TCP connections by which ranks watch each other.
const HANDSHAKES: usize = 5000;

/// Bytes so far, on the whole machine.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    /// For each device, the most that its packets can have carried.
    pub rdma: [usize; 2],
    /// TCP between local addresses all goes over loopback.
    pub tcp: usize,
}

impl Counters {
    pub fn read() -> Self {
        // The kernel repeats its last reading until its clock has ticked.
        std::thread::sleep(std::time::Duration::from_millis(5));
        let read = |path: &str| fs::read_to_string(path).unwrap().trim().parse::<usize>().unwrap();
        let packets =
            |n| read(&format!("/sys/class/infiniband/rxe{n}/ports/1/hw_counters/sent_pkts"));
        let tcp = read("/sys/class/net/lo/statistics/tx_bytes");
        Self { rdma: [0, 1].map(|device| packets(device) * MTU), tcp }
    }

    pub fn since(before: Self) -> Self {
        let now = Self::read();
        Self { rdma: [0, 1].map(|n| now.rdma[n] - before.rdma[n]), tcp: now.tcp - before.tcp }
    }

    /// Fails unless `bytes` can have gone over RDMA, and cannot have gone over TCP.
    pub fn assert_rdma_carried(self, bytes: usize, what: &str) {
        let is_rdma =
            self.rdma.iter().sum::<usize>() >= bytes && self.tcp < (bytes / 2).max(HANDSHAKES);
        assert!(is_rdma, "{what} must move {bytes} bytes, and the kernel counted {self:?}");
    }
}

/// The kernel keeps a device's counters for 10 ms unless it is told not to.
pub fn turn_off_caching() {
    for device in 0..2 {
        let path = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/lifespan");
        fs::write(path, "0").expect("this is not the machine of `make test-rdma`");
    }
}
