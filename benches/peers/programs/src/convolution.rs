//! burn trains a small convolutional network with Adam to tell which channel of an image is brightest.

use burn::backend::{Autodiff, NdArray};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams, Optimizer};
use burn::prelude::*;
use burn::tensor::activation::relu;
use fastrand::Rng;
use harness::{Meter, mix};

type Cpu = Autodiff<NdArray>;

const COLOURS: usize = 3;
const WIDTH: usize = 16;
const BATCH: usize = 12;

#[derive(Module, Debug)]
struct Network<B: Backend> {
    layers: Vec<Conv2d<B>>,
    head: Linear<B>,
}

impl<B: Backend> Network<B> {
    fn new(device: &B::Device) -> Self {
        let layer = |inputs| Conv2dConfig::new([inputs, WIDTH], [3, 3]).init(device);
        Self {
            layers: [COLOURS, WIDTH, WIDTH].map(layer).into(),
            head: LinearConfig::new(WIDTH, COLOURS).init(device),
        }
    }

    fn forward(&self, images: Tensor<B, 4>) -> Tensor<B, 2> {
        let features = self.layers.iter().fold(images, |x, layer| relu(layer.forward(x)));
        self.head.forward(features.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2))
    }
}

pub fn run(meter: &mut Meter) -> u64 {
    let device = Default::default();
    Cpu::seed(&device, 4);
    let mut network = Network::<Cpu>::new(&device);
    let (mut optimiser, criterion) = (AdamConfig::new().init(), CrossEntropyLossConfig::new().init(&device));
    let labels = Tensor::from_data(
        TensorData::new((0..BATCH).map(|image| (image % COLOURS) as i64).collect(), [BATCH]),
        &device,
    );

    let mut rng = Rng::with_seed(5);
    let losses = meter.time(|| {
        let step = |_| {
            let side = rng.usize(32..=64);
            let planes =
                (0..BATCH).flat_map(|image| (0..COLOURS).map(move |colour| image % COLOURS == colour));
            let pixels = planes.flat_map(|is_bright| std::iter::repeat_n(is_bright, side * side));
            let pixels = pixels.map(|is_bright| rng.f32() + f32::from(is_bright)).collect();
            let images = Tensor::from_data(TensorData::new(pixels, [BATCH, COLOURS, side, side]), &device);
            let loss = criterion.forward(network.forward(images), labels.clone());
            let gradients = GradientsParams::from_grads(loss.backward(), &network);
            network = optimiser.step(5e-3, network.clone(), gradients);
            loss.into_scalar()
        };
        (0..6).map(step).collect::<Vec<f32>>()
    });
    assert!(losses.last() < losses.first(), "the network learns nothing: {losses:?}");
    losses.iter().map(|loss| loss.to_bits().into()).fold(0, mix)
}
