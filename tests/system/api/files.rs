//! Saving and loading.

use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use shardstep::{Checkpoint, DType, Device, Job, Tensor};
use tempfile::tempdir;

use super::{Mlp, counting, matrix, sharded_mlp};
use crate::support::{Outcome, assert_fails, on};

pub fn saved_trees_load_on_other_placements(job: &Job) -> Outcome {
    let folder = tempdir()?;
    let path = job.on_first_rank(|| folder.path().join("mlp").to_str().map(String::from).ok_or("no text"))?;
    let saved = sharded_mlp(job, 3)?;
    job.save(&path, &saved)?;
    let mut reports = Vec::new();
    let mlp = job.create(Mlp::new).shard("up", 0, "tp").shard("down", 1, "tp");
    let loaded = mlp.progress(|done, total| reports.push((done, total))).load(&path)?;
    assert_eq!((matrix(&loaded.up), matrix(&loaded.down)), (matrix(&saved.up), matrix(&saved.down)));

    let own =
        [&loaded.up, &loaded.down].map(|array| 4 * array.local_shape().iter().product::<usize>() as u64);
    let total = own.iter().sum();
    assert_eq!((reports.first(), reports.last()), (Some(&(0, total)), Some(&(total, total))));
    assert!(reports.is_sorted());
    Ok(())
}

/// Writes counting matrices with another library.
fn store(path: &Path, tensors: &[(&str, [usize; 2])], version: Option<&str>) {
    let bytes = |[rows, columns]: [usize; 2]| counting(rows, columns).into_iter().flat_map(f32::to_le_bytes);
    let data: Vec<Vec<u8>> = tensors.iter().map(|&(_, shape)| bytes(shape).collect()).collect();
    let views = tensors.iter().zip(&data);
    let views =
        views.map(|((name, shape), data)| (name, TensorView::new(Dtype::F32, shape.into(), data).unwrap()));
    let metadata = version.map(|version| [("shardstep_format".into(), version.into())].into());
    safetensors::serialize_to_file(views, metadata, path).unwrap();
}

const MLP: [(&str, [usize; 2]); 2] = [("up", [6, 10]), ("down", [10, 6])];

#[test]
fn a_saved_file_is_versioned_safetensors() -> Outcome {
    let folder = tempdir()?;
    let path = folder.path().join("state");
    on(Device::Cpu, "tp=2", |job| {
        let flags = job.array(&counting(1, 3).mapv(|value| value > 0.0), &[(1, "tp")])?;
        let state = (flags, vec![job.array(&counting(3, 1), &[(0, "tp")])?], 7usize);
        assert_fails(job.save(folder.path().join("absent/state"), &state), &["cannot save", "absent"]);
        assert_fails(job.save(folder.path(), &state), &["cannot save", "directory"]);
        Ok(job.save(&path, &state)?)
    });
    let bytes = fs::read(&path)?;
    let file = SafeTensors::deserialize(&bytes)?;
    assert_eq!(file.tensor("0")?.data(), [0, 1, 1]);
    assert_eq!(file.tensor("1.0")?.data(), [0f32, 1.0, 2.0].map(f32::to_le_bytes).concat());
    assert_eq!(SafeTensors::read_metadata(&bytes)?.1.metadata().as_ref().unwrap()["shardstep_format"], "1");
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}

#[test]
fn loading_follows_an_index_and_converts_names_types_and_shapes() -> Outcome {
    let folder = tempdir()?;
    store(&folder.path().join("a"), &[("mlp.up", [6, 10]), ("unused", [1, 1])], None);
    store(&folder.path().join("b"), &[("mlp.down", [10, 6])], None);
    let index = r#"{"weight_map": {"mlp.up": "a", "mlp.down": "b"}}"#;
    fs::write(folder.path().join("model.safetensors.index.json"), index)?;
    let checkpoint = Checkpoint::open(&folder)?;
    assert!(checkpoint.names().eq(["mlp.down", "mlp.up"]));
    assert_eq!(
        (checkpoint.shape("mlp.up"), checkpoint.dtype("mlp.up")),
        (Some(&[6, 10][..]), Some(DType::F32))
    );
    on(Device::Cpu, "dp=2,tp=2", |job| {
        let new =
            || Mlp { up: Tensor::zeros([6, 5, 2], DType::BF16), down: Tensor::zeros([10, 6], DType::F64) };
        let mlp = job.create(new).shard("up", 1, "tp").shard("up", 1, "dp").shard("down", 1, "dp");
        let mlp = mlp.rename(|path| format!("mlp.{path}")).load(&folder)?;
        assert!(mlp.up.gather::<f32>()?.iter().eq(&counting(6, 10)));
        assert_eq!(mlp.down.gather::<f64>()?, counting(10, 6).mapv(f64::from).into_dyn());
        Ok(())
    });
    Ok(())
}

#[test]
fn bad_checkpoints_are_explained_on_every_rank() -> Outcome {
    let folder = tempdir()?;
    let path = |name| folder.path().join(name);
    store(&path("good"), &MLP, None);
    store(&path("future"), &MLP, Some("2"));
    store(&path("lacking"), &MLP[..1], None);
    store(&path("turned"), &[MLP[0], ("down", [6, 10])], None);
    let good = fs::read(path("good"))?;
    for (name, length) in [("empty", 0), ("headless", 20), ("short", good.len() - 1)] {
        fs::write(path(name), &good[..length])?;
    }
    fs::write(path("text"), "This is a page of text.")?;
    on(Device::Cpu, "tp=2", |job| {
        let load = |name| job.create(Mlp::new).shard("*", 0, "tp").load(path(name));
        assert_fails(load("absent"), &["cannot read", "absent", "No such file"]);
        assert_fails(load("."), &["neither model.safetensors"]);
        for name in ["empty", "headless", "short"] {
            assert_fails(load(name), &[name, "truncated"]);
        }
        assert_fails(load("text"), &["not a valid safetensors file"]);
        assert_fails(load("future"), &["format 2"]);
        assert_fails(load("lacking"), &["no tensor `down`", "it has `up`"]);
        assert_fails(load("turned"), &["`down`", "[6, 10], but [10, 6] is needed"]);
        assert_fails(load(["good", "short"][job.rank()]), &["short", "truncated"]);
        let integers = job.create(|| Tensor::zeros([6, 10], DType::I32)).rename(|_| "up".into());
        assert_fails(integers.load(path("good")), &["type f32", "as i32"]);
        assert_eq!(matrix(&load("good")?.down), counting(10, 6));
        Ok(())
    });
    Ok(())
}
