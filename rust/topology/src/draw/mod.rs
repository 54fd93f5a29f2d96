//! Pictures of a view: as text, and as SVG.

mod svg;
mod text;

use crate::device::{Gpu, Nic};
use crate::machine::Machine;

/// Lines in which the cells of `rows` are under each other.
pub(crate) fn columns<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let width = |nth: usize| rows.iter().map(|row| row[nth].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        String::from_iter(cells).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Machine {
    fn headline(&self) -> String {
        let counts = [
            (self.packages.len(), "package"),
            (self.numa_nodes.len(), "NUMA node"),
            (self.cores.len(), "core"),
            (self.cpus.len(), "CPU"),
            (self.gpus.len(), "GPU"),
            (self.nics.len(), "NIC"),
        ];
        let known = counts.into_iter().filter(|&(count, _)| count > 0);
        Vec::from_iter(known.map(|(count, noun)| counted(count, noun))).join(", ")
    }
}

impl Gpu {
    /// `0000:d1:00.0 (AMD)`
    fn label(&self) -> String {
        self.vendor.as_ref().map_or(self.pci.to_string(), |name| format!("{} ({name})", self.pci))
    }
}

impl Nic {
    /// `0003:01:00.0 (mlx5_0, hsi0)`
    fn label(&self) -> String {
        match Vec::from_iter(self.names()).join(", ") {
            none if none.is_empty() => self.pci.to_string(),
            names => format!("{} ({names})", self.pci),
        }
    }
}
