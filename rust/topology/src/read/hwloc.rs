//! Reads the XML of hwloc 1, 2 and 3, as `lstopo machine.xml` writes it.

use std::collections::HashMap;
use std::rc::Rc;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use crate::cpus::CpuSet;
use crate::device::{PciAddress, PciType};
use crate::error::{Error, bail, quoted, shortened};
use crate::machine::{Machine, NumaNode, Package, restrict};

/// Real machines reach about 20.
const MAX_DEPTH: usize = 128;

/// Bounds the work that a file can cause: finding each device's node takes a pass over the CPUs.
const MAX_DEVICES: usize = 16384;

/// What an element's children belong to.
#[derive(Clone, Copy, Default)]
enum Owner {
    #[default]
    Nothing,
    Gpu(usize),
    Nic(usize),
    NodeDistances,
    /// The text is a part of the distance matrix's node ids, or of its values.
    Ids,
    Values,
    /// Format 1's matrix, whose values are multiples of this base.
    Latencies(f64),
}

#[derive(Clone, Default)]
struct Scope {
    /// The CPUs of the nearest element that has any. A PCI device has none of its own.
    cpus: Rc<CpuSet>,
    owner: Owner,
}

#[derive(Default)]
struct Parser {
    machine: Machine,
    localities: HashMap<PciAddress, Rc<CpuSet>>,
    distance_ids: Vec<u32>,
    distance_values: Vec<u32>,
    is_format_1: bool,
    /// Format 1's matrices, which do not name the kind of object that they are about.
    latencies: Vec<Vec<u32>>,
    /// Format 1 may list CPUs that are offline.
    online: CpuSet,
}

struct Attributes(HashMap<String, String>);

pub(crate) fn parse(text: &str) -> Result<Machine, Error> {
    let mut reader = Reader::from_str(text);
    let mut parser = Parser::default();
    parser.walk(&mut reader).map_err(|error| {
        let before = text.bytes().take(reader.buffer_position() as usize);
        error.context(format!("line {}", before.filter(|&byte| byte == b'\n').count() + 1))
    })?;
    parser.finish()
}

fn malformed(error: impl ToString) -> Error {
    Error::new(format!("the XML is malformed: {}", shortened(&error.to_string(), 200)))
}

impl Parser {
    fn walk(&mut self, reader: &mut Reader<&[u8]>) -> Result<(), Error> {
        let (mut open, mut has_root) = (Vec::<Scope>::new(), false);
        reader.config_mut().expand_empty_elements = true;
        loop {
            match reader.read_event() {
                Ok(Event::Start(_)) if open.len() == MAX_DEPTH => {
                    bail!("the XML is nested too deep: more than {MAX_DEPTH} levels")
                }
                Ok(Event::Start(element)) => {
                    let (name, attributes) = (element.name().0, Attributes::of(&element)?);
                    open.push(match open.last() {
                        Some(parent) => self.enter(name, &attributes, parent)?,
                        None if has_root => bail!("a second document follows the first"),
                        None => {
                            self.is_format_1 = format(name, &attributes)? == 1;
                            Scope::default()
                        }
                    });
                    has_root = true;
                }
                Ok(Event::End(_)) => drop(open.pop()),
                Ok(Event::Text(text)) => self.add_distances(open.last(), &text)?,
                Ok(Event::Eof) if has_root && open.is_empty() => return Ok(()),
                // Each syntax error is about something that was not closed before the end.
                Ok(Event::Eof) | Err(quick_xml::Error::Syntax(_)) => {
                    bail!("the XML is truncated: it ends before </topology>. Copy it again")
                }
                Ok(_) => {}
                Err(error) => return Err(malformed(error)),
            }
        }
    }

    fn enter(&mut self, name: &str, element: &Attributes, parent: &Scope) -> Result<Scope, Error> {
        let owner = match (name, parent.owner) {
            ("object", _) => return self.add_object(element, parent),
            ("info", Owner::Gpu(nth)) => {
                let (uuid, value) = (&mut self.machine.gpus[nth].uuid, element.text("value"));
                match element.text("name") {
                    "NVIDIAUUID" => *uuid = Some(value.to_owned()),
                    "AMDUUID" => *uuid = Some(format!("GPU-{value:0>16}")),
                    _ => {}
                }
                Owner::Nothing
            }
            ("distances2", _)
                if element.text("type") == "NUMANode"
                    && element.text("indexing") == "os"
                    && matches!(element.text("name"), "" | "NUMALatency")
                    && self.distance_ids.is_empty() =>
            {
                Owner::NodeDistances
            }
            ("distances", _) => {
                self.latencies.push(Vec::new());
                Owner::Latencies(element.decimal("latency_base")?)
            }
            ("latency", Owner::Latencies(base)) => {
                let distance = (element.decimal("value")? * base).round() as u32;
                if let Some(values) = self.latencies.last_mut() {
                    values.push(distance);
                }
                Owner::Nothing
            }
            ("indexes", Owner::NodeDistances) => Owner::Ids,
            ("u64values", Owner::NodeDistances) => Owner::Values,
            _ => Owner::Nothing,
        };
        Ok(Scope { cpus: parent.cpus.clone(), owner })
    }

    fn add_object(&mut self, object: &Attributes, parent: &Scope) -> Result<Scope, Error> {
        let cpus = match object.0.get("cpuset") {
            Some(mask) => Rc::new(CpuSet::from_mask(mask)?),
            None => parent.cpus.clone(),
        };
        let (machine, mut owner) = (&mut self.machine, Owner::Nothing);
        // Read again and not copied, so that no object holds more CPUs than its own text names.
        let mask = |name| CpuSet::from_mask(object.text(name));
        match object.text("type") {
            "Machine" => {
                machine.cpuset = mask("allowed_cpuset")?;
                machine.memory_nodes = mask("allowed_nodeset")?;
                self.online = mask("online_cpuset")?;
            }
            "System" => bail!("it describes several machines. Run `lstopo machine.xml` on one"),
            "Package" | "Socket" => {
                let id = object.id().unwrap_or(machine.packages.len() as u32);
                machine.packages.push(Package { id, cpus: mask("cpuset")? });
            }
            "NUMANode" => {
                let (id, cpus) = (object.id()?, mask("cpuset")?);
                machine.numa_nodes.push(NumaNode { id, cpus, distances: Default::default() });
            }
            "L3Cache" => machine.l3_regions.push(mask("cpuset")?),
            "Cache" if object.text("depth") == "3" => machine.l3_regions.push(mask("cpuset")?),
            "Core" => machine.cores.push(mask("cpuset")?),
            "PU" => machine.cpus.extend([object.id()?]),
            "PCIDev" => owner = self.add_device(object, &cpus)?,
            "OSDev" => {
                owner = parent.owner;
                if let Owner::Nic(nth) = owner {
                    let (nic, name) = (&mut machine.nics[nth], object.text("name").to_owned());
                    // Formats 1 and 2 have a code for each kind, and format 3 a bit.
                    match object.text("osdev_type") {
                        "3" | "32" | "48" => nic.rdma_devices.push(name),
                        _ => nic.interfaces.push(name),
                    }
                }
            }
            _ => {}
        }
        Ok(Scope { cpus, owner })
    }

    fn add_device(&mut self, object: &Attributes, cpus: &Rc<CpuSet>) -> Result<Owner, Error> {
        let pci = PciAddress::try_from(object.text("pci_busid").to_owned())?;
        // `0302 [10de:1db1] ...` is the class, the vendor and the device.
        let text = object.text("pci_type");
        let words = text.split([' ', '[', ':', ']']).filter(|word| !word.is_empty());
        let mut ids = words.map(|word| u16::from_str_radix(word, 16).ok());
        let [Some(class), vendor, device] = [(); 3].map(|()| ids.next().flatten()) else {
            bail!("the device {pci} has the bad pci_type {}", quoted(text));
        };
        let (kind, Machine { gpus, nics, .. }) =
            (PciType { class, vendor, device }, &mut self.machine);
        let owner = if let Some(gpu) = kind.as_gpu(pci) {
            gpus.push(gpu);
            Owner::Gpu(gpus.len() - 1)
        } else if let Some(nic) = kind.as_nic(pci) {
            nics.push(nic);
            Owner::Nic(nics.len() - 1)
        } else {
            return Ok(Owner::Nothing);
        };
        if gpus.len() + nics.len() > MAX_DEVICES {
            bail!("it has more than {MAX_DEVICES} GPUs and NICs");
        }
        self.localities.insert(pci, cpus.clone());
        Ok(owner)
    }

    fn add_distances(&mut self, scope: Option<&Scope>, text: &str) -> Result<(), Error> {
        let list = match scope.map(|scope| scope.owner) {
            Some(Owner::Ids) => &mut self.distance_ids,
            Some(Owner::Values) => &mut self.distance_values,
            _ => return Ok(()),
        };
        for word in text.split_whitespace() {
            let bad = |_| Error::new(format!("the distances hold {}, not a number", quoted(word)));
            list.push(word.parse().map_err(bad)?);
        }
        Ok(())
    }

    /// Fills in what format 1 leaves unsaid.
    fn upgrade(&mut self) {
        let machine = &mut self.machine;
        machine.cpus = restrict(&machine.cpus, &self.online);
        if machine.numa_nodes.is_empty() {
            let cpus = machine.cpus.clone();
            machine.numa_nodes.push(NumaNode { id: 0, cpus, distances: Default::default() });
        }
        let cells = machine.numa_nodes.len().checked_pow(2);
        if let Some(values) = self.latencies.drain(..).find(|values| Some(values.len()) == cells) {
            self.distance_ids = machine.numa_nodes.iter().map(|node| node.id).collect();
            self.distance_values = values;
        }
    }

    fn finish(mut self) -> Result<Machine, Error> {
        if self.is_format_1 {
            self.upgrade();
        }
        let (mut machine, ids) = (self.machine.normalize()?, self.distance_ids);
        if ids.len().checked_pow(2) != Some(self.distance_values.len()) {
            bail!("{} nodes cannot have {} distances", ids.len(), self.distance_values.len());
        }
        for (id, row) in ids.iter().zip(self.distance_values.chunks(ids.len().max(1))) {
            if let Some(node) = machine.numa_nodes.iter_mut().find(|node| node.id == *id) {
                node.distances = ids.iter().copied().zip(row.iter().copied()).collect();
            }
        }
        let nodes = HashMap::<_, _>::from_iter(
            self.localities.into_iter().map(|(pci, cpus)| (pci, machine.node_local_to(&cpus))),
        );
        machine.gpus.iter_mut().for_each(|gpu| gpu.numa = nodes[&gpu.pci]);
        machine.nics.iter_mut().for_each(|nic| nic.numa = nodes[&nic.pci]);
        Ok(machine)
    }
}

/// The format's major version.
fn format(name: &str, root: &Attributes) -> Result<u32, Error> {
    match name {
        "topology" => {}
        "system" | "graphs" => bail!(
            "this is NCCL's (or RCCL's) topology XML, which lists no cores. On that machine, run \
             `ucc-rs topo --json > machine.json` or `lstopo machine.xml`, and name that file"
        ),
        _ => bail!("this is not hwloc XML: it starts with {}, not <topology>", quoted(name)),
    }
    // Format 1 states no version.
    let version = root.0.get("version").map_or("1", |version| version.trim());
    match version.split('.').next().map(str::parse) {
        Some(Ok(major @ 1..=3)) => Ok(major),
        _ => bail!(
            "hwloc XML format {} is not supported. On that machine, run \
             `ucc-rs topo --json > machine.json`, and name that file",
            quoted(version)
        ),
    }
}

impl Attributes {
    fn of(element: &BytesStart<'_>) -> Result<Self, Error> {
        let pairs = element.attributes().map(|attribute| {
            let attribute = attribute.map_err(malformed)?;
            let value = attribute.normalized_value(XmlVersion::Explicit1_0).map_err(malformed)?;
            Ok((attribute.key.0.to_owned(), value.into_owned()))
        });
        pairs.collect::<Result<_, _>>().map(Self)
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    fn decimal(&self, name: &str) -> Result<f64, Error> {
        let text = self.text(name);
        let bad = |_| Error::new(format!("the distances hold {}, not a number", quoted(text)));
        text.parse().map_err(bad)
    }

    fn id(&self) -> Result<u32, Error> {
        let (kind, id) = (self.text("type"), self.text("os_index"));
        id.parse().map_err(|_| Error::new(format!("a {kind} has the bad os_index {}", quoted(id))))
    }
}
