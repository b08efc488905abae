//! NVRTC and its caches.

use std::{fs, path::Path, thread, time::Duration};

use shardstep_device::Compiler;

const SOURCE: &str = r#"extern "C" __global__ void run(int* x) { *x += 1; }"#;

fn compiler(folder: &Path) -> Compiler {
    Compiler::new(Some(folder.into())).unwrap()
}

#[test]
fn threads_compile_each_source_once() {
    let (compiler, other) = (Compiler::new(None).unwrap(), SOURCE.replace('1', "2"));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let cubins = compiler.compile_all(&[SOURCE, &other, SOURCE], 90).unwrap();
                assert!(cubins[0].bytes().starts_with(b"\x7fELF"));
                assert!(cubins[0] != cubins[1] && cubins[0] == cubins[2]);
            });
        }
    });
    assert_eq!(compiler.compiled(), 2);
}

#[test]
fn an_error_carries_the_log() {
    let result = Compiler::new(None).unwrap().compile_all(&[SOURCE, "int x = undeclared_name;"], 80);
    let message = result.unwrap_err().to_string();
    assert!(message.contains("undeclared_name"), "{message}");
}

#[test]
fn a_compile_that_outlasts_its_deadline_is_an_error() {
    let lines: String = (0..20_000).map(|i| format!("x[{}] = sinf(x[{}] + {i});\n", i % 7, i % 5)).collect();
    let slow = &format!("extern \"C\" __global__ void run(float* x) {{ {lines} }}");
    let compiler = Compiler::new(None).unwrap().with_timeout(Duration::from_millis(200));
    let message = compiler.compile_all(&[slow], 90).unwrap_err().to_string();
    assert!(message.contains("still compiling after 200ms"), "{message}");
}

#[test]
fn the_disk_cache_tells_capabilities_apart() {
    let folder = tempfile::tempdir().unwrap();
    let first = compiler(folder.path()).compile(SOURCE, 90).unwrap();
    let later = compiler(folder.path());
    assert_eq!((later.compile(SOURCE, 90).unwrap(), later.compiled()), (first.clone(), 0));
    assert_ne!(later.compile(SOURCE, 80).unwrap(), first);
}

#[test]
fn a_damaged_entry_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let good = compiler(folder.path()).compile(SOURCE, 90).unwrap();
    let only_child = |path: &Path| fs::read_dir(path).unwrap().next().unwrap().unwrap().path();
    let entry = only_child(&only_child(folder.path()));
    let whole = fs::read(&entry).unwrap();
    let mut flipped = whole.clone();
    flipped[100] ^= 1;
    for damaged in [&[][..], &whole[..whole.len() - 1], &flipped] {
        fs::write(&entry, damaged).unwrap();
        assert_eq!(compiler(folder.path()).compile(SOURCE, 90).unwrap(), good);
        assert_eq!(fs::read(&entry).unwrap(), whole);
    }
}

#[test]
fn an_unwritable_folder_is_no_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(compiler(&file.path().join("cache")).compile(SOURCE, 90).is_ok());
}
