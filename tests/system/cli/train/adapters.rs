//! LoRA: peft's adapters in every command, runs that train one, and exports.

use shardstep::{Checkpoint, DType};

use super::{tuning::reference, *};
use crate::{
    cli::{list, new_ids},
    models::{families::family, ids, json},
};

const CHATS: &str = "--data chats.jsonl";

impl Scratch {
    fn set(&self, file: &str, field: &str, value: Value) {
        let mut fields = json(self.file(file));
        fields[field] = value;
        self.write(file, fields.to_string());
    }
}

#[test]
fn oracle_an_adapter_of_pefts_gives_its_tokens_and_its_loss() {
    let (folder, expected) = (Scratch::of_tuning(), &reference()["adapter"]);
    let prompts = ids::<Vec<u32>>(&expected["prompts"]);
    let prompts: String = prompts.iter().map(|prompt| format!(" --prompt-ids {}", list(prompt))).collect();
    stderr_of(folder.command("export --model adapter --out merged --max-shard-size 40kB"));
    assert!(
        folder.file("merged/model.safetensors.index.json").exists()
            && !folder.file("merged/adapter_config.json").exists()
    );
    for model in ["model --adapter adapter --mesh tp=3", "adapter --mesh pp=2,fsdp=2", "merged"] {
        let tokens =
            new_ids(&mut folder.command(&format!("generate --max-new-tokens 16 --model {model}{prompts}")));
        assert_eq!(json!(tokens), expected["greedy"], "{model}");
        let step = folder.records(&format!("train --model {model} {CHATS} --batch 6 --no-save"));
        let losses = [folder.loss(&format!("--model {model} {CHATS}")), column(&step, "loss")[0]];
        assert_near(&losses, &[expected["chats_loss"].as_f64().unwrap(); 2], 2e-5);
    }
    folder.set("adapter/adapter_config.json", "use_rslora", json!(true));
    folder.set("adapter/adapter_config.json", "lora_alpha", json!(4));
    assert_near(
        &[folder.loss(&format!("--model adapter {CHATS}"))],
        &[expected["chats_loss"].as_f64().unwrap()],
        2e-5,
    );
}

#[test]
fn oracle_what_we_lack_of_peft_is_refused_by_name() {
    for (field, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("alpha_pattern", json!({"^.*q_proj": 2})),
        ("a_later_setting", json!(1)),
        ("r", json!(5)),
        ("lora_dropout", json!(0.1)),
    ] {
        let folder = Scratch::of_tuning();
        folder.set("adapter/adapter_config.json", field, value);
        assert_refused(
            &mut folder.command(&format!("train --model adapter {CHATS} --no-save")),
            &format!("`{field}` is"),
        );
    }
    let folder = Scratch::of_tuning();
    for (flags, cause) in [
        ("model --lora-rank 2 --lora-target q_proj,query", "`query` is no layer"),
        ("model --lora-alpha 2", "need --lora-rank"),
        ("model --quantize fp8", "--quantize needs --lora-rank"),
        ("adapter --lora-rank 2", "has an adapter already"),
        ("adapter --adapter adapter", "takes no --adapter"),
        (
            &format!("{} --adapter adapter", fs::canonicalize(tiny("llama")).unwrap().display()),
            "does not fit",
        ),
    ] {
        assert_refused(&mut folder.command(&format!("train {CHATS} --no-save --model {flags}")), cause);
    }
    assert_refused(&mut folder.command("export --model adapter --out model"), "not empty");
}

#[test]
fn oracle_a_run_trains_an_adapter_resumes_it_and_exports_it() {
    let folder = Scratch::of_tuning();
    let train = |flags: &str| {
        folder.records(&format!("train --model model {CHATS} --validation chats.jsonl --ranks 2 {flags}"))
    };
    let recipe = "--lora-rank 4 --lora-target q_proj,down_proj --batch 3 --lr 0.02";
    let whole = train(&format!("{recipe} --epochs 3 --out whole"));
    train(&format!("{recipe} --steps 2 --out run"));
    assert_eq!(train("--epochs 3 --out run --resume"), whole[2..]);
    let [own, other] =
        ["run", "whole"].map(|run| fs::read(folder.file(run).join("adapter_model.safetensors")).unwrap());
    let settings = json(folder.file("run/adapter_config.json"));
    assert!(own == other && !folder.file("run/config.json").exists());
    assert_eq!(
        json!([settings["r"], settings["lora_alpha"], settings["target_modules"]]),
        json!([4, 8, ["down_proj", "q_proj"]])
    );
    let state = Checkpoint::open(folder.file("run/checkpoint-6")).unwrap();
    assert!(state.names().all(|name| name.contains(".lora_") || name == "optimizer.steps"));

    let last = column(&whole[5..], "validation_loss")[0];
    assert!(last < reference()["chats"]["loss"].as_f64().unwrap() - 0.1, "{last}");
    stderr_of(folder.command("export --model run --out merged"));
    let losses = ["run", "run/checkpoint-6", "model --adapter run", "merged"]
        .map(|model| folder.loss(&format!("--model {model} {CHATS}")));
    assert_near(&losses, &[last; 4], 2e-5);
    assert_eq!(train("--lora-rank 1 --steps 1 --out run --overwrite")[0]["lr"], 2e-4);
    assert!(!folder.file("run/checkpoint-6").exists());
}

#[test]
fn oracle_an_export_has_the_type_of_the_model_that_was_trained() {
    let folder = Scratch::of_tuning();
    let dtype = |model: &str| {
        let stored = Checkpoint::open(folder.file(model)).unwrap().dtype("lm_head.weight").unwrap();
        (stored, json(folder.file(model).join("config.json"))["torch_dtype"].clone())
    };
    stderr_of(folder.command("export --model model --dtype bf16 --out half"));
    folder.records(&format!("train --model half {CHATS} --out run"));
    stderr_of(folder.command("export --model run/checkpoint-1 --out first"));
    stderr_of(folder.command("export --model run --out last --ranks 2"));
    assert!(["half", "first", "last"].iter().all(|model| dtype(model) == (DType::BF16, json!("bfloat16"))));
    let [first, last] =
        ["first", "last"].map(|model| fs::read(folder.file(model).join("model.safetensors")).unwrap());
    assert!(first == last);

    let explain = "explain --model half --work train --lora-rank 2 --dtype f32 --json";
    let plan = output_of(&mut folder.command(explain));
    assert!(plan.contains("base.lm_head.weight") && !plan.contains("optimizer.first.lm_head"), "{plan}");
}

#[test]
fn oracle_what_is_made_of_a_checkpoint_keeps_the_model_for_images() {
    let (folder, original) = (Scratch::with_rows(2), fs::canonicalize(family("gemma3")).unwrap());
    records(folder.command("train --data data.jsonl --out run --model").arg(&original));
    stderr_of(folder.command("export --model run/checkpoint-1 --out exported"));
    folder.records("train --model run/checkpoint-1 --data data.jsonl --out second");
    let names = |model: PathBuf| {
        let mut names = Vec::from_iter(Checkpoint::open(model).unwrap().names().map(str::to_owned));
        names.sort();
        names
    };
    assert!(
        ["run", "exported", "second"]
            .iter()
            .all(|model| names(folder.file(model)) == names(original.clone()))
    );
}

/// These have joined, transposed, latent and quantised matrices, experts, and a model for images.
#[test]
fn oracle_adapters_fit_other_families() {
    let folder = Scratch::with_rows(6);
    folder.write(
        "data.jsonl",
        json_lines((0..6).map(|row| json!({"input_ids": Vec::from_iter(12 + row..18 + 2 * row)}))),
    );
    let models =
        ["phi3", "qwen3_5_moe", "deepseek_v3", "qwen3_fp8"].map(family).into_iter().chain([tiny("gpt2")]);
    for (number, model) in models.enumerate() {
        let (model, data) = (fs::canonicalize(model).unwrap(), "--data data.jsonl");
        let flags = format!(
            "{data} --validation data.jsonl --lora-rank 2 --lr 0.02 --steps 3 --mesh tp=2 --out run{number}"
        );
        let steps = records(folder.command(&format!("train {flags} --model")).arg(&model));
        let last = column(&steps[2..], "validation_loss")[0];
        stderr_of(folder.command(&format!("export --model run{number} --dtype f32 --out merged{number}")));
        let losses = ["run", "merged"].map(|name| folder.loss(&format!("--model {name}{number} {data}")));
        assert_near(&losses, &[last; 2], 2e-5);
        assert!(
            last < records(folder.command(&format!("eval {data} --model")).arg(&model))[0]["loss"]
                .as_f64()
                .unwrap()
        );
    }
}
