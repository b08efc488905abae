//! The top classes of ResNet-18 for images that are split by rows. Usage: `resnet [dp=2,rows=2]`.

use shardstep::{
    Checkpoint, Result, Tensor, Tree, WindowOptions, launch,
    models::{Files, download},
    ndarray::Array4,
    nn::{BatchNorm, Conv, Linear},
};

#[derive(Tree)]
struct ResNet<T = Tensor> {
    conv1: Conv<T>,
    bn1: BatchNorm<T>,
    layer1: Vec<Block<T>>,
    layer2: Vec<Block<T>>,
    layer3: Vec<Block<T>>,
    layer4: Vec<Block<T>>,
    fc: Linear<T>,
}

#[derive(Tree)]
struct Block<T = Tensor> {
    conv1: Conv<T>,
    bn1: BatchNorm<T>,
    conv2: Conv<T>,
    bn2: BatchNorm<T>,
    downsample: Option<(Conv<T>, BatchNorm<T>)>,
}

fn slide(stride: usize, padding: usize) -> WindowOptions {
    WindowOptions::new().stride([stride]).padding([padding])
}

/// The file has all sizes, but no strides and no padding.
fn new(file: &Checkpoint) -> Result<ResNet> {
    let mut net: ResNet = file.tree()?;
    net.conv1.options = slide(2, 3);
    net.visit(|_, block: &mut Block| {
        block.conv1.options = slide(if block.downsample.is_some() { 2 } else { 1 }, 1);
        block.conv2.options = slide(1, 1);
        block.downsample.iter_mut().for_each(|(conv, _)| conv.options = slide(2, 0));
    });
    Ok(net)
}

fn classify(net: &ResNet, images: Tensor) -> (Tensor, Tensor) {
    let mut x = net.bn1.forward(net.conv1.forward(images)).relu().max_pool([3, 3], &slide(2, 1));
    for block in [&net.layer1, &net.layer2, &net.layer3, &net.layer4].into_iter().flatten() {
        let y = block.bn2.forward(block.conv2.forward(block.bn1.forward(block.conv1.forward(x)).relu()));
        x = (y + block.downsample.as_ref().map_or(x, |(conv, norm)| norm.forward(conv.forward(x)))).relu();
    }
    net.fc.forward(x.mean([2, 3])).topk(3, 1)
}

fn main() -> Result {
    launch(&std::env::args().nth(1).unwrap_or("dp=*,rows=2".into()), |job| {
        let folder = download(job, "timm/resnet18.a1_in1k", Files::OfAnyModel)?;
        let net = job.create(|| new(&Checkpoint::open(&folder)?)).load(&folder)?;
        let rings = |(n, c, i, j)| ((i * i + (n + 1) * j * j) as f32 / 500.0 + c as f32).sin();
        let images = job.array(&Array4::from_shape_fn((2, 3, 224, 224), rings), &[(0, "dp"), (2, "rows")])?;
        let (logits, classes) = job.step(classify).run(&net, &images)?;
        job.print(format!("{:.4}\n{}", logits.gather::<f32>()?, classes.gather::<i64>()?));
        Ok(())
    })
}
