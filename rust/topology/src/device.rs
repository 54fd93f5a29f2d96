//! GPUs and NICs, and how to tell them from other PCI functions.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::error::{Error, quoted};

pub(crate) const NVIDIA: &str = "NVIDIA";
pub(crate) const AMD: &str = "AMD";
const INTEL: &str = "Intel";

/// The makers of compute GPUs, by PCI id. On a machine with several, the first one's are used.
pub(crate) const VENDORS: [(u16, &str); 3] = [(0x10de, NVIDIA), (0x1002, AMD), (0x8086, INTEL)];

/// Makers of the display chips in management controllers and virtual machines: Cirrus, Matrox,
/// QEMU, Microsoft, VMware, XGI, Huawei, ASPEED, virtio, QXL, Amazon and VirtualBox.
const CONSOLE_VENDORS: [u16; 12] = [
    0x1013, 0x102b, 0x1234, 0x1414, 0x15ad, 0x18ca, 0x19e5, 0x1a03, 0x1af4, 0x1b36, 0x1d0f, 0x80ee,
];

/// ATI's Rage XL, Radeon 7000 and ES1000, which did that job in older servers.
const ATI_CONSOLES: [u16; 3] = [0x4752, 0x5159, 0x515e];

/// Shows as `0000:d1:00.0`, and sorts as the bus does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    slot: u8,
    function: u8,
}

impl PciAddress {
    /// Buses are numbered depth first, so devices behind one switch have close numbers.
    pub(crate) fn bus_distance(self, other: Self) -> (u32, u8) {
        (self.domain.abs_diff(other.domain), self.bus.abs_diff(other.bus))
    }
}

impl TryFrom<String> for PciAddress {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let parse = || {
            let (domain, rest) = text.trim().split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (slot, function) = rest.split_once('.')?;
            let [bus, slot, function] = [bus, slot, function].map(|n| u8::from_str_radix(n, 16));
            let domain = u32::from_str_radix(domain, 16).ok()?;
            Some(Self { domain, bus: bus.ok()?, slot: slot.ok()?, function: function.ok()? })
        };
        let bad = || format!("{} is not a PCI address such as 0000:d1:00.0", quoted(&text));
        parse().ok_or_else(|| Error::new(bad()))
    }
}

impl Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, slot, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

/// A graphics or compute processor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// Its position in PCI order over the whole machine, whatever a process may see.
    pub index: usize,
    /// Its address.
    pub pci: PciAddress,
    /// The NUMA node of its nearest CPUs, if known.
    #[serde(deserialize_with = "Option::deserialize")]
    pub numa: Option<u32>,
    /// `NVIDIA`, `AMD` or `Intel`.
    pub vendor: Option<String>,
    /// Its vendor and device ids, as in `1002:7408`.
    pub model: Option<String>,
    /// As `*_VISIBLE_DEVICES` spell it.
    pub uuid: Option<String>,
    /// Whether a container or a device cgroup keeps the job from opening it.
    #[serde(default)]
    pub denied: bool,
}

/// A network adapter's PCI function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Nic {
    /// Its position in PCI order.
    pub index: usize,
    /// Its address.
    pub pci: PciAddress,
    /// The NUMA node of its nearest CPUs, if known.
    #[serde(deserialize_with = "Option::deserialize")]
    pub numa: Option<u32>,
    /// Its vendor and device ids, as in `15b3:1019`.
    pub model: Option<String>,
    /// Its network interfaces, such as `hsn0`.
    #[serde(default)]
    pub interfaces: Vec<String>,
    /// Its RDMA devices, such as `mlx5_0`.
    #[serde(default)]
    pub rdma_devices: Vec<String>,
}

impl Nic {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.rdma_devices.iter().chain(&self.interfaces).map(String::as_str)
    }
}

/// What a PCI function says that it is. Trimmed copies of sysfs have only the class.
#[derive(Clone, Copy)]
pub(crate) struct PciType {
    pub(crate) class: u16,
    pub(crate) vendor: Option<u16>,
    pub(crate) device: Option<u16>,
}

impl PciType {
    pub(crate) fn as_gpu(self, pci: PciAddress) -> Option<Gpu> {
        let vendor = VENDORS.iter().find(|(id, _)| Some(*id) == self.vendor).map(|(_, name)| *name);
        let is_console = self.vendor.is_some_and(|id| CONSOLE_VENDORS.contains(&id))
            || (vendor == Some(AMD) && self.device.is_some_and(|id| ATI_CONSOLES.contains(&id)));
        // From the MI300 on, AMD's GPUs call themselves processing accelerators.
        let is_gpu = self.class >> 8 == 0x03 || (self.class == 0x1200 && vendor == Some(AMD));
        let vendor = vendor.map(str::to_owned);
        (is_gpu && !is_console).then(|| Gpu { pci, vendor, model: self.model(), ..Gpu::default() })
    }

    pub(crate) fn as_nic(self, pci: PciAddress) -> Option<Nic> {
        let is_nic = self.class >> 8 == 0x02 || self.class == 0x0c06;
        is_nic.then(|| Nic { pci, model: self.model(), ..Nic::default() })
    }

    fn model(self) -> Option<String> {
        Some(format!("{:04x}:{:04x}", self.vendor?, self.device?))
    }
}
