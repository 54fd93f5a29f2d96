//! The nearest GPU and NIC.

use super::generate::{Shape, folder, sysfs, with};
use super::set;
use crate::Variables;
use crate::process::network::far_devices;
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
