//! The variables that hide and renumber GPUs.

use super::generate::Shape;
use super::{set, variables};
use crate::view::View;

/// The suggested GPU and device.
fn suggestion(view: View, cpus: &str) -> Option<(usize, usize)> {
    let view = view.confined_to(set(cpus)).unwrap();
    view.suggested_gpu().zip(view.suggested_device().unwrap())
}

#[test]
fn cuda_numbers_gpus_in_the_order_of_its_list() {
    for (text, expected) in [
        ("", Some((3, 3))),
        ("CUDA_VISIBLE_DEVICES=3,0", Some((3, 0))),
        ("CUDA_VISIBLE_DEVICES=0,2", Some((2, 1))),
        ("CUDA_VISIBLE_DEVICES=GPU-a0,GPU-a3ffffffffffffff", Some((3, 1))),
        ("CUDA_VISIBLE_DEVICES=1,-1,3", Some((1, 0))),
        ("CUDA_VISIBLE_DEVICES=1,9,3", Some((1, 0))),
        ("CUDA_VISIBLE_DEVICES=GPU-a", None),
        ("CUDA_VISIBLE_DEVICES=3,3", None),
        ("CUDA_VISIBLE_DEVICES=", None),
        ("ROCR_VISIBLE_DEVICES=0 HIP_VISIBLE_DEVICES=0", Some((3, 3))),
    ] {
        assert_eq!(suggestion(Shape::dgx().view(&variables(text)), "15"), expected, "{text}");
    }
}

#[test]
fn hip_chooses_among_the_gpus_that_rocr_leaves() {
    for (text, expected) in [
        ("ROCR_VISIBLE_DEVICES=7", (7, 0)),
        ("ROCR_VISIBLE_DEVICES=GPU-a1ffffffffffffff,7", (7, 1)),
        ("HIP_VISIBLE_DEVICES=0,6", (6, 1)),
        ("ROCR_VISIBLE_DEVICES=4,5,6,7 HIP_VISIBLE_DEVICES=0,3", (7, 1)),
        ("ROCR_VISIBLE_DEVICES=4,5,6,7 CUDA_VISIBLE_DEVICES=3", (7, 0)),
        ("HIP_VISIBLE_DEVICES=7 CUDA_VISIBLE_DEVICES=0", (7, 0)),
    ] {
        let view = Shape::frontier().view(&variables(text));
        assert_eq!(suggestion(view, "41-47"), Some(expected), "{text}");
    }
}

#[test]
fn a_device_number_that_only_the_driver_knows_is_not_guessed() {
    let mixed = |text| {
        let mut view = Shape::dgx().view(&variables(text));
        view.machine.gpus[0].model = Some("10de:1db1".into());
        view
    };
    let refusal = |view: View| view.suggested_device().unwrap_err().to_string();
    assert!(refusal(mixed("")).contains("CUDA_DEVICE_ORDER=PCI_BUS_ID"));
    assert!(refusal(mixed("CUDA_VISIBLE_DEVICES=1")).contains("CUDA_DEVICE_ORDER=PCI_BUS_ID"));
    assert!(refusal(mixed("CUDA_VISIBLE_DEVICES=MIG-12")).contains("MIG-12"));
    assert_eq!(suggestion(mixed("CUDA_DEVICE_ORDER=PCI_BUS_ID"), "15"), Some((3, 3)));
    assert_eq!(suggestion(mixed("CUDA_VISIBLE_DEVICES=GPU-a3"), "15"), Some((3, 0)));
}
