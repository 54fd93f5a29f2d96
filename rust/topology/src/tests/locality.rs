//! The nearest GPU and NIC.

use super::generate::{Files, Shape, folder, sysfs, with};
use super::set;
use crate::Variables;
use crate::process::network::{LocalRank, choose, far_devices};
use crate::read::Root;
use crate::view::View;

fn on(shape: &Shape, cpus: &str) -> View {
    shape.view(&Variables::new()).confined_to(set(cpus)).unwrap()
}

fn gpu_of_each(shape: &Shape, cpus: impl Iterator<Item = u32>) -> Vec<usize> {
    cpus.map(|cpu| on(shape, &cpu.to_string()).suggested_gpu().unwrap()).collect()
}

#[test]
fn l3_regions_go_to_their_nodes_gpus_in_order() {
    let table = [4, 5, 2, 3, 6, 7, 0, 1];
    assert_eq!(gpu_of_each(&Shape::frontier(), (0..64).step_by(8)), table);
    assert_eq!(gpu_of_each(&Shape::frontier(), (71..128).step_by(8)), table);
}

#[test]
fn cores_are_shared_out_where_l3_regions_are_too_few() {
    assert_eq!(gpu_of_each(&Shape::dgx(), (0..16).step_by(2)), [0, 0, 1, 1, 2, 2, 3, 3]);
    let alternating = Shape { cores: 2, alternates: true, ..Shape::dgx() };
    assert_eq!(gpu_of_each(&alternating, 0..4), [0, 2, 1, 3]);
}

#[test]
fn a_node_with_no_gpu_takes_the_least_distant() {
    let shape = Shape { nodes: 2, cores: 1, gpus: vec![3, 1], ..Shape::dgx() };
    assert_eq!(gpu_of_each(&shape, 0..4), [1, 1, 0, 0]);
}

#[test]
fn only_cores_that_span_several_regions_draw_a_warning() {
    assert_eq!(on(&Shape::frontier(), "41-47,105").warnings(), [""; 0]);
    let view = on(&Shape::frontier(), "39-47");
    assert_eq!(view.suggested_gpu(), Some(7));
    assert!(view.warnings()[0].contains("several GPUs (6-7)"));
}

#[test]
fn the_nearest_nic_is_on_the_same_node() {
    let nic = |cpus| on(&Shape::frontier(), cpus).nearest_nic().unwrap().index;
    assert_eq!(["0", "16", "41-47", "63"].map(nic), [2, 1, 3, 0]);
}

#[test]
fn a_nic_is_left_out_only_for_a_nearer_one_of_its_model_on_the_same_network() {
    let far = |cpus, subnet: &str, manager: &str, more: &[(&str, &str)]| {
        let routes = format!("eth0 0001 00000000 1 0 0 0 FF\neth1 {subnet} 00000000 1 0 0 0 FF");
        let mut files = with(sysfs(&Shape::dgx().machine()), more);
        files.insert("proc/thread-self/net/route".into(), routes);
        for (nth, manager) in ["0x1", manager].into_iter().enumerate() {
            let port = format!("sys/class/infiniband/mlx5_{nth}/ports/1");
            files.insert(format!("{port}/link_layer"), "InfiniBand".into());
            files.insert(format!("{port}/gids/0"), format!("fe80:0000:0000:0000:0:0:0:{nth}"));
            files.insert(format!("{port}/sm_lid"), manager.into());
        }
        let devices = ["eth0", "eth1", "lo", "mlx5_0:1", "mlx5_1:1"];
        far_devices(&Root::new(folder(&files).path()), &set(cpus), &devices)
    };
    assert_eq!(far("0-3", "0001", "0x1", &[]), ["eth1", "mlx5_1:1"]);
    assert_eq!(far("8", "0001", "0x1", &[]), ["eth0", "mlx5_0:1"]);
    assert_eq!(far("0-15", "0001", "0x1", &[]), [""; 0]);
    assert_eq!(far("0-3", "0002", "0x2", &[]), [""; 0]);
    let other_model = [("sys/bus/pci/devices/0000:80:00.0/device", "0x1017")];
    assert_eq!(far("0-3", "0001", "0x1", &other_model), [""; 0]);
}

const PORTS: [&str; 4] = ["mlx5_0:1", "mlx5_1:1", "mlx5_2:1", "mlx5_3:1"];

/// Two NUMA nodes of 8 cores, each with two InfiniBand ports. `managers` tells their fabrics.
fn four_ports(managers: [u8; 4]) -> Files {
    let mut files = sysfs(&Shape { nics: vec![0, 0, 1, 1], ..Shape::dgx() }.machine());
    for (nth, manager) in managers.into_iter().enumerate() {
        let port = format!("sys/class/infiniband/mlx5_{nth}/ports/1");
        files.insert(format!("{port}/link_layer"), "InfiniBand".into());
        files.insert(format!("{port}/gids/0"), format!("fe80:0000:0000:0000:0:0:0:{nth}"));
        files.insert(format!("{port}/sm_lid"), format!("{manager:#x}"));
        files.insert(format!("{port}/lid"), format!("{:#x}", 16 + nth));
    }
    files
}

/// The digits of the ports that each rank takes, given its CPUs.
fn ports_of(files: &Files, cpus: &[&str], size: Option<usize>) -> Vec<String> {
    let folder = folder(files);
    let ports = |(rank, cpus): (usize, &&str)| {
        let own = choose(&Root::new(folder.path()), &set(cpus), &PORTS, LocalRank { rank, size });
        own.iter().map(|name| &name[5..6]).collect()
    };
    cpus.iter().enumerate().map(ports).collect()
}

#[test]
fn the_ranks_of_a_host_take_different_nics_nearest_first() {
    let files = four_ports([1; 4]);
    let unbound = |size| ports_of(&files, &vec!["0-15"; size], Some(size));
    assert_eq!(unbound(1), ["0123"]);
    assert_eq!(unbound(2), ["01", "23"]);
    assert_eq!(unbound(4), ["0", "1", "2", "3"]);
    assert_eq!(unbound(8), ["0", "0", "1", "1", "2", "2", "3", "3"]);
    assert_eq!(ports_of(&files, &["0-15"; 5], None), ["0", "1", "2", "3", "0"]);
    assert_eq!(ports_of(&files, &["8", "9", "0", "1"], Some(4)), ["2", "3", "0", "1"]);
    assert_eq!(ports_of(&files, &["8-15"], Some(1)), ["23"]);
}

#[test]
fn every_rank_keeps_a_nic_on_each_fabric() {
    let each = |files: &Files| ports_of(files, &["0-15"; 2], Some(2));
    assert_eq!(each(&four_ports([1, 2, 1, 2])), ["01", "23"]);
    assert_eq!(each(&four_ports([1, 1, 1, 2])), ["03", "123"]);
    assert_eq!(each(&four_ports([1, 2, 3, 4])), ["0123"; 2]);
    let same_lid = [("sys/class/infiniband/mlx5_3/ports/1/lid", "0x10")];
    assert_eq!(each(&with(four_ports([1; 4]), &same_lid)), ["0123"; 2]);
    let ip_subnets = [
        ("sys/class/infiniband/mlx5_0/device/net/ib0/mtu", ""),
        ("sys/class/infiniband/mlx5_2/device/net/ib2/mtu", ""),
        ("proc/thread-self/net/route", "ib0 01 00000000 1 0 0 0 FF\nib2 02 00000000 1 0 0 0 FF"),
    ];
    assert_eq!(each(&with(four_ports([1; 4]), &ip_subnets)), ["0123"; 2]);
}

#[test]
fn efa_devices_are_one_network() {
    let mut files = four_ports([1, 2, 3, 4]);
    for nth in 0..4 {
        files.insert(format!("sys/class/infiniband/mlx5_{nth}/device/uevent"), "DRIVER=efa".into());
    }
    assert_eq!(ports_of(&files, &["0-15"; 4], Some(4)), ["0", "1", "2", "3"]);
}
