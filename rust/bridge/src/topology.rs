//! The topology crate's part of `ucc_rs._native`. Records cross as JSON, errors as `ValueError`.

use std::fs;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ucc_rs_topology::{self as topology, CpuSet, Mesh, Placement, Variables, process};

pub fn value_error(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// A machine, and what one process may use of it.
#[pyclass(frozen, module = "ucc_rs._native")]
pub struct View(topology::View);

#[pymethods]
impl View {
    #[new]
    fn new(
        python: Python<'_>,
        source: Option<PathBuf>,
        pid: Option<u32>,
        cpus: Option<&str>,
    ) -> PyResult<Self> {
        // Under the GIL, no Python thread changes the environment meanwhile.
        let variables = process::environment();
        let read = || {
            let view = match (source, pid) {
                (Some(source), _) => topology::View::read(&source, &variables)?,
                (None, Some(pid)) => process::view_of(pid)?,
                (None, None) => process::view(&variables)?,
            };
            match cpus {
                Some(cpus) => view.confined_to(cpus.parse()?),
                None => Ok(view),
            }
        };
        python.detach(read).map(Self).map_err(value_error)
    }

    fn with_plan(&self, ranks: usize) -> PyResult<Self> {
        let plan = self.0.plan_for(ranks).map_err(value_error)?;
        Ok(Self(topology::View { plan, ..self.0.clone() }))
    }

    fn suggested_device(&self) -> PyResult<Option<usize>> {
        self.0.suggested_device().map_err(value_error)
    }

    fn placement(&self, rank: u32, host: String, device: Option<usize>) -> PyResult<String> {
        let mut own = self.0.placement(device).map_err(value_error)?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or(host.clone());
        (own.rank, own.host, own.boot_id, own.pid) = (rank, host, boot_id, std::process::id());
        serde_json::to_string(&own).map_err(value_error)
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn tree(&self) -> String {
        self.0.tree()
    }

    fn machine_tree(&self) -> String {
        self.0.machine_tree()
    }

    fn is_confined(&self) -> bool {
        self.0.affinity != self.0.machine.cpus
    }

    fn plan_warnings(&self) -> Vec<String> {
        self.0.plan_warnings()
    }

    fn summary(&self, pid: u32) -> String {
        self.0.summary(pid)
    }

    fn plan_table(&self) -> String {
        self.0.plan_table()
    }

    fn svg(&self) -> String {
        self.0.svg()
    }
}

/// The local rank, its CPUs, its GPU, and the plan's warnings.
type Binding = (usize, Vec<u32>, Option<usize>, Vec<String>);

/// Moves this process to its share of the machine.
#[pyfunction]
pub fn bind(inherited: Vec<u32>) -> PyResult<Binding> {
    let (share, warnings) = process::bind(CpuSet::from_iter(inherited)).map_err(value_error)?;
    Ok((share.rank, share.cpus.ids().collect(), share.gpu, warnings))
}

/// The table of what `View.placement` returned on each rank, and the findings as JSON.
#[pyfunction]
pub fn check_placements(placements: Vec<String>) -> PyResult<(String, String)> {
    let parsed = placements.iter().map(|json| serde_json::from_str(json).map_err(value_error));
    let placements = parsed.collect::<PyResult<Vec<Placement>>>()?;
    let findings = topology::check(&placements);
    let json = serde_json::to_string(&findings).map_err(value_error)?;
    Ok((topology::table(&placements, &findings), json))
}

/// What its launchers have told this process.
#[pyclass(frozen, get_all, module = "ucc_rs._native")]
pub struct Launch {
    rank: usize,
    world_size: usize,
    local_rank: Option<usize>,
    local_size: Option<usize>,
    torch_variables: Variables,
    launchers: Vec<&'static str>,
}

#[pymethods]
impl Launch {
    #[new]
    fn new() -> PyResult<Self> {
        let topology::Launch {
            rank,
            world_size,
            local_rank,
            local_size,
            torch_variables,
            launchers,
            ..
        } = process::launch().map_err(value_error)?;
        Ok(Self { rank, world_size, local_rank, local_size, torch_variables, launchers })
    }

    #[staticmethod]
    fn has_launcher() -> bool {
        topology::Launch::has_launcher(&process::environment())
    }
}

/// The name, rank and size of each dimension.
#[pyfunction]
pub fn mesh_coordinates(
    mesh: &str,
    rank: usize,
    size: usize,
) -> PyResult<Vec<(String, usize, usize)>> {
    let coordinates = Mesh::parse(mesh, size).map_err(value_error)?.coordinates(rank);
    Ok(coordinates.into_iter().map(|each| (each.name, each.rank, each.size)).collect())
}

/// Refuses a name that cannot become `NAME_RANK`.
#[pyfunction]
pub fn check_dimension_name(name: &str) -> PyResult<()> {
    topology::check_dimension_name(name).map_err(value_error)
}
