//! sysfs, hwloc XML and our own JSON.

use proptest::prelude::*;

use super::generate::{Files, Shape, folder, shapes, sysfs, with, xml, xml_1};
use super::{seeded, set, variables};
use crate::Variables;
use crate::cpus::CpuSet;
use crate::error::Error;
use crate::read::parse;
use crate::view::View;

fn read(files: &Files) -> Result<View, Error> {
    View::read(folder(files).path(), &Variables::new())
}

fn dgx_with(more: &[(&str, &str)]) -> View {
    read(&with(sysfs(&Shape::dgx().machine()), more)).unwrap()
}

fn refusal(text: &str) -> String {
    parse(text.as_bytes(), &Variables::new()).unwrap_err().to_string()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn every_source_gives_the_machine_that_it_describes(shape in shapes(), is_amd: bool) {
        let gpu_vendor = if is_amd { 0x1002 } else { 0x10de };
        let view = Shape { gpu_vendor, ..shape }.view(&Variables::new());
        prop_assert_eq!(&read(&sysfs(&view.machine))?, &view);
        prop_assert_eq!(&parse(xml(&view.machine).as_bytes(), &Variables::new())?, &view);
        prop_assert_eq!(&parse(xml_1(&view.machine).as_bytes(), &Variables::new())?, &view);
    }

    #[test]
    fn packages_with_no_id_are_known_by_their_siblings(shape in shapes()) {
        let machine = shape.machine();
        let mut files = sysfs(&machine);
        for package in &machine.packages {
            for cpu in package.cpus.ids() {
                let folder = format!("sys/devices/system/cpu/cpu{cpu}/topology");
                files.insert(format!("{folder}/physical_package_id"), "-1".into());
                files.insert(format!("{folder}/core_siblings_list"), package.cpus.to_string());
            }
        }
        prop_assert_eq!(read(&files)?.machine.packages, machine.packages);
    }

    #[test]
    fn json_keeps_what_the_process_saw(shape in shapes(), ranks in 1..9usize) {
        let mut view = shape.view(&variables("CUDA_VISIBLE_DEVICES=1,0 SECRET=x"));
        view.affinity = set("0");
        view.plan = view.plan_for(ranks)?;
        let json = view.to_json();
        prop_assert!(!json.contains("SECRET"));
        prop_assert_eq!(parse(json.as_bytes(), &variables("CUDA_VISIBLE_DEVICES=2"))?, view);
    }

    #[test]
    fn missing_files_give_a_smaller_answer(shape in shapes(), seed: u64, kept in 0..10u8) {
        let (whole, mut rng) = (shape.machine(), fastrand::Rng::with_seed(seed));
        let mut files = sysfs(&whole);
        files.retain(|path, _| path.ends_with("cpu/online") || rng.u8(..10) < kept);
        let view = read(&files)?;
        super::fuzz::use_in_every_way(&view);
        let found = view.machine;
        prop_assert_eq!(&found.cpus, &whole.cpus);
        prop_assert!(found.l3_regions.iter().all(|region| whole.l3_regions.contains(region)));
        prop_assert!(found.cores.iter().all(|core| whole.cores.iter().any(|c| core.is_subset(c))));
        prop_assert!(found.gpus.iter().all(|gpu| whole.gpus.iter().any(|g| g.pci == gpu.pci)));
    }

    #[test]
    fn a_cpu_list_reads_back(ids in prop::collection::btree_set(0..80u32, 0..60)) {
        let cpus = CpuSet::from_iter(ids);
        prop_assert_eq!(set(&cpus.to_string()), cpus);
    }
}

#[test]
fn cpu_lists_are_read_as_the_kernel_taskset_and_topo_write_them() {
    for list in ["0,2,4-5", "0-4:2,5", " 5, 4, 2, 0\n", "0 2 4 5"] {
        assert_eq!(Vec::from_iter(set(list).ids()), [0, 2, 4, 5], "{list:?}");
    }
    for list in ["3-1", "-1", "1-", "1,,2", "a", "0x3", "1.5", "0-4:0", "8192", "0-99999999999"] {
        assert!(list.parse::<CpuSet>().unwrap_err().to_string().starts_with("bad CPU list"));
    }
    assert_eq!(CpuSet::from_mask("0x00000003,,0x80000000").unwrap(), set("31,64-65"));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let view = Shape::frontier().view(&Variables::new());
    for text in [xml(&view.machine), view.to_json()] {
        let marked = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        let little = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
        let big = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_be_bytes));
        for bytes in [marked.as_bytes(), &little, &big] {
            assert_eq!(parse(bytes, &Variables::new()).unwrap(), view);
        }
    }
}

#[test]
fn format_1_has_one_node_if_it_names_none_and_may_list_offline_cpus() {
    let text = "<topology><object type='Machine' cpuset='0x7' online_cpuset='0x5'>\
                <object type='PU' os_index='0'/><object type='PU' os_index='1'/>\
                <object type='PU' os_index='2'/></object></topology>";
    let machine = parse(text.as_bytes(), &Variables::new()).unwrap().machine;
    let nodes = Vec::from_iter(machine.numa_nodes.into_iter().map(|node| (node.id, node.cpus)));
    assert_eq!((machine.cpus, nodes), (set("0,2"), vec![(0, set("0,2"))]));
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let view = Shape { cores: 1, gpus: vec![1], nics: vec![], ..Shape::dgx() };
    let view = view.view(&Variables::new());
    for text in [xml(&view.machine), view.to_json()] {
        for len in 1..text.len() {
            let message = refusal(&text[..len]);
            assert!(message.contains("truncated"), "{message} after {:?}", &text[..len]);
        }
    }
}

#[test]
fn a_refusal_names_the_cause() {
    let view = Shape::dgx().view(&Variables::new());
    let (xml, json) = (xml(&view.machine), view.to_json());
    for (text, cause) in [
        (String::new(), "empty"),
        ("BZh91AY".into(), "compressed"),
        ("<html></html>".into(), "not hwloc XML"),
        (xml.replace("version=\"2.0\"", "version=\"4.0\""), "format \"4.0\" is not supported"),
        ("<system version=\"1\"><cpu numaid=\"0\"/></system>".into(), "NCCL's"),
        ("<topology><object type=\"System\"/></topology>".into(), "several machines"),
        (xml.replace("0x0000ff00", "0xgg"), "bad CPU mask"),
        (xml.replace("<indexes>0 ", "<indexes>"), "1 nodes cannot have 4 distances"),
        (xml.repeat(2), "second document"),
        (format!("<topology version=\"3.0\">{}", "<object>".repeat(200)), "nested too deep"),
        ("[".repeat(200), "nested too deep"),
        (json.replace("\"version\":1", "\"version\":2"), "Upgrade"),
        (json.replace("\"cores\":[[0]", "\"cores\":[[1]"), "CPU 1 twice"),
        (json.replace("\"numa\":1", "\"numa\":5"), "on node 5"),
        (json.replacen("\"numa\":0,", "", 1), "missing field `numa`"),
        (json.replacen("\"NVIDIA\"", "\"nvidia\"", 1), "must be NVIDIA"),
        (json.replacen("\"NVIDIA\"", "null", 1), "must be NVIDIA"),
    ] {
        assert!(refusal(&text).contains(cause), "{} lacks {cause}", refusal(&text));
    }
}

#[test]
fn the_cpuset_is_found_under_both_kinds_of_cgroup() {
    let layouts: [&[(&str, &str)]; 3] = [
        &[
            ("proc/self/cgroup", "3:cpuset:/slurm/job_7\n0::/\n"),
            ("proc/mounts", "cgroup /cg/sets cgroup rw,cpuset 0 0\n"),
            ("cg/sets/cpuset.effective_cpus", "0-15"),
            ("cg/sets/slurm/job_7/cpuset.effective_cpus", "1-7"),
        ],
        // A task's own group has no controller.
        &[
            ("proc/self/cgroup", "0::/job_7/task_0\n"),
            ("sys/fs/cgroup/cpuset.cpus.effective", "0-15"),
            ("sys/fs/cgroup/job_7/cpuset.cpus.effective", "1-7"),
        ],
        // A container has its group mounted as the top one.
        &[("proc/self/cpuset", "/docker/f00"), ("sys/fs/cgroup/cpuset/cpuset.cpus", "1-7")],
    ];
    for files in layouts {
        assert_eq!(dgx_with(files).machine.cpuset, set("1-7"), "{files:?}");
    }
}

#[test]
fn a_gpu_whose_device_file_is_hidden_keeps_its_index_and_loses_its_device_number() {
    let view = dgx_with(&[("dev/nvidiactl", ""), ("dev/nvidia1", ""), ("dev/nvidia3", "")]);
    let view = view.confined_to(set("12-15")).unwrap();
    assert_eq!((view.suggested_gpu(), view.suggested_device()), (Some(3), Ok(Some(1))));
}

#[test]
fn gpus_of_each_vendor_count_and_console_chips_and_switches_do_not() {
    for (class, vendor, device, expected) in [
        ("0x038000", "0x8086", "0x0bd5", Some("Intel")),
        ("0x120000", "0x1002", "0x74a1", Some("AMD")),
        ("0x030000", "0x10de", "0x2684", Some("NVIDIA")),
        ("0x068000", "0x10de", "0x22a3", None),
        ("0x030000", "0x1a03", "0x2000", None),
        ("0x030000", "0x1002", "0x515e", None),
    ] {
        let view = read(&with(
            Files::new(),
            &[
                ("sys/devices/system/cpu/online", "0-3"),
                ("sys/bus/pci/devices/0000:03:00.0/class", class),
                ("sys/bus/pci/devices/0000:03:00.0/vendor", vendor),
                ("sys/bus/pci/devices/0000:03:00.0/device", device),
                ("sys/bus/pci/devices/0000:03:00.0/numa_node", "-1"),
            ],
        ));
        let view = view.unwrap();
        assert_eq!(view.machine.gpus.first().and_then(|gpu| gpu.vendor.as_deref()), expected);
        assert_eq!(view.suggested_gpu(), expected.map(|_| 0));
    }
}
