//! Checkpoints in which each rank has a file.

use std::{fs, path::Path};

use shardstep::{Array, Checkpoint, DType, Device, Job, Placement, Reduce, Tensor, ndarray::arr1};

use super::{Mlp, split_mlp, values};
use crate::support::{Outcome, assert_fails, on};

on_each_device!(a_checkpoint_moves_between_meshes);

type State<T = Tensor> = (Mlp<T>, T, T);

/// Splits that `axes` names, of an MLP, a count and an empty tensor.
fn state(job: &Job, splits: &[(&str, usize, &str)], seed: u64) -> shardstep::Result<State<Array>> {
    let count = || (Tensor::uniform(()) * 1e6).cast(DType::I64);
    let state = job.create(|| (Mlp::new(), count(), Tensor::zeros([0, 2], DType::F32)));
    splits.iter().fold(state, |state, &(pattern, dim, axis)| state.shard(pattern, dim, axis)).init(seed)
}

fn contents((mlp, count, _): &State<Array>) -> ([Vec<f32>; 2], i64) {
    ([values(&mlp.up), values(&mlp.down)], count.item().unwrap())
}

fn a_checkpoint_moves_between_meshes(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let meshes: [(&str, &[_]); 5] = [
        ("a=2,b=2", &[("0.*", 0, "a"), ("0.up", 1, "b"), ("2", 0, "a")]),
        ("a=4", &[("0.*", 1, "a")]),
        ("a=1", &[]),
        ("a=2,b=3", &[("0.*", 0, "b"), ("0.down", 0, "a")]),
        ("a=3", &[("0.up", 1, "a")]),
    ];
    let expected = on(device, "a=1", |job| Ok(contents(&state(job, &[], 0)?)));
    for ((mesh, splits), number) in meshes.into_iter().zip(0u64..) {
        let path = |number: u64| folder.path().join(format!("deep/{number}"));
        on(device, mesh, |job| {
            let mut state = state(job, splits, number)?;
            if let Some(earlier) = number.checked_sub(1) {
                job.restore(path(earlier), &mut state)?;
            }
            assert_eq!(contents(&state), expected);
            job.checkpoint(path(number), &state, "a \"note\"\n")?;
            let loaded = job.create(Mlp::new).rename(|name| format!("0.{name}")).load(path(number))?;
            assert_eq!(values(&loaded.down), expected.0[1]);
            Ok(())
        });
        let checkpoint = Checkpoint::open(path(number)).unwrap();
        assert_eq!((checkpoint.note(), checkpoint.shape("0.up")), (Some("a \"note\"\n"), Some(&[5, 7][..])));
    }
    assert_eq!(fs::read_dir(folder.path().join("deep")).unwrap().count(), meshes.len());
}

#[test]
fn any_damage_is_named_and_changes_no_array() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let check = |job: &Job, path: &Path, words: &[&str]| -> Outcome {
        let mut mlp = split_mlp(job, 2)?;
        let before = [values(&mlp.up), values(&mlp.down)];
        assert_fails(job.restore(path, &mut mlp), words);
        assert_eq!([values(&mlp.up), values(&mlp.down)], before);
        assert_fails(job.create(Mlp::new).load(path), words);
        Ok(())
    };
    on(Device::Cpu, "tp=3", |job| Ok(job.checkpoint(&path, &split_mlp(job, 1)?, "step 17")?));
    let replaced = |old: &'static str, new: &'static str| {
        move |bytes: &mut Vec<u8>| {
            let at = bytes.windows(old.len()).position(|part| part == old.as_bytes()).unwrap();
            bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        }
    };
    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 7] = [
        ("rank-00002.safetensors", &|bytes| *bytes.last_mut().unwrap() ^= 1, "its checksum does not match"),
        ("rank-00001.safetensors", &replaced("[0,3]", "[0,2]"), "its checksum does not match"),
        ("rank-00001.safetensors", &|bytes| bytes.truncate(bytes.len() - 1), "truncated"),
        ("rank-00000.safetensors", &Vec::clear, "truncated"),
        ("checkpoint.json", &replaced("step 17", "step 71"), "its checksum does not match"),
        ("checkpoint.json", &|bytes| bytes.truncate(40), "damaged"),
        ("checkpoint.json", &replaced("checkpoint\": 1", "checkpoint\": 2"), "it has format 2"),
    ];
    for (file, damage, cause) in cases {
        let whole = fs::read(path.join(file)).unwrap();
        let mut damaged = whole.clone();
        damage(&mut damaged);
        fs::write(path.join(file), damaged).unwrap();
        on(Device::Cpu, "tp=2", |job| check(job, &path, &[file, cause]));
        fs::write(path.join(file), whole).unwrap();
    }
    fs::remove_file(path.join("rank-00002.safetensors")).unwrap();
    on(Device::Cpu, "tp=2", |job| {
        check(job, &path, &["rank-00002.safetensors", "No such file"])?;
        let (partial, mlp) = (folder.path().join("partial"), split_mlp(job, 1)?);
        job.checkpoint(&partial, &Mlp { up: mlp.up.copy()?, down: mlp.up }, "")?;
        check(job, &partial, &["`down`", "has shape [5, 7], but [7, 3] is needed"])
    });
}

#[test]
fn nothing_is_overwritten_and_debris_is_no_obstacle() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    fs::create_dir(folder.path().join(".saved.partial")).unwrap();
    fs::write(folder.path().join(".saved.partial/rank-00001.safetensors"), "half").unwrap();
    on(Device::Cpu, "tp=2", |job| {
        job.checkpoint(&path, &split_mlp(job, 1)?, "first")?;
        assert_fails(job.checkpoint(&path, &split_mlp(job, 2)?, "second"), &["saved: it exists already"]);
        let parts =
            job.array_from_shard(&arr1(&[1.0f32]), &[1], Placement::new().pending(Reduce::Sum, "tp"))?;
        assert_fails(job.checkpoint(folder.path().join("parts"), &parts, ""), &["has a reduction pending"]);
        let (mlp, file) = (split_mlp(job, 1)?, folder.path().join("file"));
        assert_fails(job.save_as(&file, &mlp, |_, shape| ("x".into(), shape.into())), &["two arrays", "`x`"]);
        assert_fails(job.save_as(&file, &mlp, |name, _| (name.into(), vec![35])), &["`down`", "as [35]"]);
        Ok(())
    });
    assert_eq!(Checkpoint::open(&path).unwrap().note(), Some("first"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
