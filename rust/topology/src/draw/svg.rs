//! Draws the machine with the ranks on it: a band for each NUMA node, and a box for each core.

use std::collections::BTreeMap;

use quick_xml::escape::escape;

use crate::cpus::CpuSet;
use crate::machine::Core;
use crate::plan::Share;
use crate::view::View;

const MARGIN: usize = 12;
const CELL: usize = 46;
const CELLS_PER_ROW: usize = 8;
const ROW: usize = 40;
const LINE: usize = 22;
const CORES_WIDTH: usize = CELL * CELLS_PER_ROW + MARGIN;
const DEVICES_WIDTH: usize = 380;
const WIDTH: usize = CORES_WIDTH + DEVICES_WIDTH + 5 * MARGIN;

const UNUSED: &str = "#ffffff";
const FORBIDDEN: &str = "#d4d4d4";
/// Light enough for black text. Colours repeat, so each box also names its ranks.
const RANK_COLOURS: [&str; 8] =
    ["#8ecae6", "#ffc971", "#a7d99b", "#f4a6b7", "#c3b1e1", "#f6e27f", "#8fded0", "#e0b59b"];

fn rectangle(x: usize, y: usize, width: usize, height: usize, fill: &str) -> String {
    format!(
        "<rect x=\"{x}\" y=\"{y}\" width=\"{width}\" height=\"{height}\" rx=\"3\" \
         fill=\"{fill}\" stroke=\"#777\"/>\n"
    )
}

fn text_at(x: usize, y: usize, text: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\">{}</text>\n", escape(text))
}

fn with_tooltip(title: &str, shapes: &str) -> String {
    format!("<g><title>{}</title>\n{shapes}</g>\n", escape(title))
}

impl View {
    /// The plan's ranks on the machine, or this process if there is no plan.
    pub fn svg(&self) -> String {
        let machine = &self.machine;
        let mut body = text_at(MARGIN, LINE, &machine.headline());
        let who = if self.plan.is_empty() { "this process" } else { "local ranks (r0, r1, ...)" };
        let legend = format!("Each core shows its first CPU. Colour: {who}. Grey: out of reach.");
        body += &text_at(MARGIN, 2 * LINE, &legend);
        let mut y = 2 * LINE + MARGIN;

        let (cores, users) = (machine.cores_in_order(), self.nic_users());
        let mut drawn = Vec::new();
        for band in cores.chunk_by(|a, b| (a.package, a.node) == (b.package, b.node)) {
            let Core { package, node, .. } = band[0];
            let package = package.map(|nth| format!("Package {}", machine.packages[nth].id));
            let title = package.into_iter().chain(node.map(|id| format!("NUMA node {id}")));
            // A node that spans packages has several bands, and its devices go in the first.
            let devices =
                if drawn.contains(&node) { Vec::new() } else { self.devices(node, &users) };
            drawn.push(node);
            body += &self.band(&mut y, &Vec::from_iter(title).join(", "), band, &devices);
        }
        let others = machine.numa_nodes.iter().map(|node| Some(node.id)).chain([None]);
        for node in others.filter(|node| !drawn.contains(node)) {
            let devices = self.devices(node, &users);
            let title = match node {
                Some(id) => format!("NUMA node {id}: memory only"),
                None if devices.is_empty() => continue,
                None => "On no known NUMA node".to_owned(),
            };
            body += &self.band(&mut y, &title, &[], &devices);
        }
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{y}\" \
             viewBox=\"0 0 {WIDTH} {y}\" font-family=\"sans-serif\" font-size=\"12\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }

    /// Draws cores on the left and devices on the right, from `top`, and moves `top` below them.
    fn band(
        &self,
        top: &mut usize,
        title: &str,
        cores: &[Core<'_>],
        devices: &[(String, &str)],
    ) -> String {
        let (left, right) = (2 * MARGIN, 3 * MARGIN + CORES_WIDTH);
        let mut shapes = text_at(left, *top + LINE - 5, title);
        let mut y = *top + LINE + 4;
        for region in cores.chunk_by(|a, b| a.l3 == b.l3) {
            let height = LINE + region.len().div_ceil(CELLS_PER_ROW) * ROW + 2;
            shapes += &rectangle(left, y, CORES_WIDTH, height, "#e9eef3");
            let name = region[0].l3.map_or("Cores".into(), |nth| format!("L3 region {nth}"));
            shapes += &text_at(left + 8, y + LINE - 7, &name);
            for (nth, core) in region.iter().enumerate() {
                let (column, row) = (nth % CELLS_PER_ROW, nth / CELLS_PER_ROW);
                shapes += &self.core(left + 8 + column * CELL, y + LINE + row * ROW, core.cpus);
            }
            y += height + 6;
        }
        let mut device_y = *top + LINE + 4;
        for (label, fill) in devices {
            let text = text_at(right + 8, device_y + LINE - 7, label);
            let frame = rectangle(right, device_y, DEVICES_WIDTH, LINE, fill);
            shapes += &with_tooltip(label, &(frame + &text));
            device_y += LINE + 6;
        }
        let height = y.max(device_y) - *top;
        let frame = rectangle(MARGIN, *top, WIDTH - 2 * MARGIN, height, "#f7f7f2");
        *top += height + MARGIN;
        frame + &shapes
    }

    fn core(&self, x: usize, y: usize, cpus: &CpuSet) -> String {
        let ranks = self.ranks_where(|share| !share.cpus.is_disjoint(cpus));
        let is_mine = !self.affinity.is_disjoint(cpus);
        let is_allowed = is_mine || !self.machine.cpuset.is_disjoint(cpus);
        let mut shapes = rectangle(x, y, CELL - 4, ROW - 4, self.fill(&ranks, is_mine, is_allowed));
        shapes += &text_at(x + 4, y + 14, &cpus.first().map(u32::to_string).unwrap_or_default());
        let mut title = cpus.named("CPU");
        if let Some(first) = ranks.first() {
            let more = if ranks.len() > 1 { "+" } else { "" };
            shapes += &text_at(x + 4, y + 30, &format!("r{first}{more}"));
            title += &format!(": {}", ranks.named("rank"));
        }
        with_tooltip(&title, &shapes)
    }

    /// The label and colour of each GPU and NIC of a node.
    fn devices(
        &self,
        node: Option<u32>,
        users: &BTreeMap<usize, CpuSet>,
    ) -> Vec<(String, &'static str)> {
        let (visible, suggested) = (self.visible().gpus, self.suggested_gpu());
        let labelled = |label: String, ranks: &CpuSet| match ranks.is_empty() {
            true => label,
            false => format!("{label}, {}", ranks.named("rank")),
        };
        let gpus = self.machine.gpus.iter().filter(|gpu| gpu.numa == node).map(|gpu| {
            let ranks = self.ranks_where(|share| share.gpu == Some(gpu.index));
            let fill =
                self.fill(&ranks, suggested == Some(gpu.index), visible.contains(&gpu.index));
            (labelled(format!("GPU {}: {}", gpu.index, gpu.label()), &ranks), fill)
        });
        let nics = self.machine.nics.iter().filter(|nic| nic.numa == node).map(|nic| {
            let ranks = users.get(&nic.index).cloned().unwrap_or_default();
            let label = labelled(format!("NIC {}: {}", nic.index, nic.label()), &ranks);
            (label, self.fill(&ranks, false, true))
        });
        gpus.chain(nics).collect()
    }

    /// The ranks that take each NIC, by its index.
    fn nic_users(&self) -> BTreeMap<usize, CpuSet> {
        let mut users = BTreeMap::<_, CpuSet>::new();
        for share in &self.plan {
            if let Some(nic) = self.machine.nic_for(share, self.plan.len()) {
                users.entry(nic.index).or_default().extend([share.rank as u32]);
            }
        }
        users
    }

    fn ranks_where(&self, is_here: impl Fn(&Share) -> bool) -> CpuSet {
        self.plan.iter().filter(|share| is_here(share)).map(|share| share.rank as u32).collect()
    }

    fn fill(&self, ranks: &CpuSet, is_mine: bool, is_allowed: bool) -> &'static str {
        match ranks.first() {
            Some(&rank) => RANK_COLOURS[rank as usize % RANK_COLOURS.len()],
            None if is_mine && self.plan.is_empty() => RANK_COLOURS[0],
            None if is_allowed => UNUSED,
            None => FORBIDDEN,
        }
    }
}
