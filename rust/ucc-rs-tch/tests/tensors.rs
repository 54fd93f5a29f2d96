//! What this crate adds to a group: shapes, kinds and strides.

#[path = "../../ucc-rs/tests/ranks/mod.rs"]
mod ranks;

use tch::{Device, Kind, Tensor};
use ucc_rs_tch::TensorGroup;
use ucc_rs_tch::ucc_rs::ReduceOp;

fn on_two_ranks(body: impl FnOnce(&TensorGroup, i64)) {
    ranks::on_ranks(2, |group| {
        let rank = group.rank() as i64;
        body(&group.into(), rank);
    });
}

/// Four rows of three, stored column by column.
fn of_rank(rank: i64, kind: Kind) -> Tensor {
    (Tensor::arange(12, (kind, Device::Cpu)) + 20 * rank).view([3, 4]).tr()
}

#[test]
fn every_call_gives_what_pytorch_computes() {
    use Kind::{BFloat16, Double, Float, Half, Int, Int8, Int16, Int64, Uint8};
    on_two_ranks(|group, rank| {
        for kind in [Uint8, Int8, Int16, Int, Int64, Half, BFloat16, Float, Double] {
            let (mine, both) = (|| of_rank(rank, kind), [of_rank(0, kind), of_rank(1, kind)]);
            let (sum, stacked) = (&both[0] + &both[1], Tensor::stack(&both, 0));
            let rows = |tensor: &Tensor| tensor.narrow(0, 2 * rank, 2);

            assert!(group.all_gather(&mine()).unwrap().equal(&stacked));
            let gathered = group.gather(&mine(), 1).unwrap();
            assert_eq!(gathered.map(|all| all.equal(&stacked)), (rank == 1).then_some(true));
            assert!(group.scatter(&mine(), 1).unwrap().equal(&rows(&both[1])));
            assert!(group.reduce_scatter(&mine(), ReduceOp::Sum).unwrap().equal(&rows(&sum)));
            let exchanged = Tensor::cat(&both.each_ref().map(rows), 0);
            assert!(group.all_to_all(&mine()).unwrap().equal(&exchanged));

            for mut tensor in [mine(), mine().contiguous()] {
                group.all_reduce(&mut tensor, ReduceOp::Sum).unwrap();
                assert!(tensor.equal(&sum));
            }
            let mut tensor = mine();
            group.reduce(&mut tensor, ReduceOp::Sum, 0).unwrap();
            assert!(tensor.equal(if rank == 0 { &sum } else { &both[1] }));
            group.broadcast(&mut tensor, 0).unwrap();
            assert!(tensor.equal(&sum));
            let mut tensor = mine();
            match rank {
                0 => group.send(&tensor, 1, 5).unwrap(),
                _ => group.recv(&mut tensor, 0, 5).unwrap(),
            }
            assert!(tensor.equal(&both[0]));
        }
    });
}

#[test]
fn a_refusal_names_its_cause_and_leaves_the_group_usable() {
    on_two_ranks(|group, rank| {
        let flags = Tensor::from_slice(&[true]);
        assert!(group.all_gather(&flags).unwrap_err().to_string().contains("Bool"));
        let odd = of_rank(rank, Kind::Float).tr();
        assert!(group.all_to_all(&odd).unwrap_err().to_string().contains("[3, 4]"));
        assert!(group.all_gather(&Tensor::new()).unwrap_err().to_string().contains("undefined"));
        let mut expanded = Tensor::from_slice(&[1_i32]).expand([3], false);
        assert!(group.broadcast(&mut expanded, 0).unwrap_err().to_string().contains("expanded"));
        let zeros = Tensor::internal_efficientzerotensor([4], (Kind::Float, Device::Cpu));
        assert_eq!(group.all_gather(&zeros).unwrap().abs().sum(None).double_value(&[]), 0.0);
        let empty = Tensor::zeros([0, 3], (Kind::Float, Device::Cpu));
        assert_eq!(group.all_gather(&empty).unwrap().size(), [2, 0, 3]);
    });
}

#[test]
fn a_refusal_on_one_rank_fails_the_other() {
    on_two_ranks(|group, rank| {
        let mut tensor = Tensor::ones([1], ([Kind::Float, Kind::Bool][rank as usize], Device::Cpu));
        let error = group.all_reduce(&mut tensor, ReduceOp::Sum).unwrap_err().to_string();
        assert!(error.contains(["rank 1", "Bool"][rank as usize]), "{error}");
        assert!(group.group().barrier().is_err());
    });
}
