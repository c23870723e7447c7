//! Convolutions, as cuDNN and PyTorch's depthwise kernels run them.

use vramscope_protocol::work::Convolution;

use crate::{KernelTime, Model, Spread, overlapped, round_up, width};

/// Tensor cores take input channels eight at a time, and the narrowest tile has 32 output channels.
const INPUT_TILE: f64 = 8.0;
const OUTPUT_TILE: f64 = 32.0;
/// cuDNN picks among hundreds of engines, so it is less regular than cuBLAS.
const WIDER: f64 = 1.15;

impl Model<'_> {
    pub(crate) fn convolution(&self, convolution: &Convolution) -> KernelTime {
        let (constants, flops) = (&self.constants.convolution, self.rates.flops(convolution.precision));
        let Convolution { input_pixels, output_pixels, input_channels, output_channels, .. } = *convolution;
        let [pixels, groups, taps] = [output_pixels, convolution.groups, convolution.taps].map(|n| n as f64);
        let (inputs, outputs) = (input_channels as f64 / groups, output_channels as f64 / groups);
        let weights = groups * inputs * outputs * taps;
        let activations = groups * (input_pixels as f64 * inputs + pixels * outputs);
        let bytes = (activations + weights) * width(convolution.precision);
        let (curve, copy) = (self.curve(flops), bytes / self.rates.bandwidth);

        let (forward, gradient) = if inputs == 1.0 && groups > 1.0 {
            let per_cycle = if convolution.is_channels_last {
                constants.depthwise_last
            } else {
                constants.depthwise_first
            };
            let compute = pixels * weights / (per_cycle * self.rates.cycles());
            (
                overlapped(compute, copy / constants.depthwise_bandwidth, curve.overlap),
                constants.depthwise_gradient,
            )
        } else {
            let (share, inputs) = match flops.on_tensor_cores {
                true => (constants.tensor_cores, round_up(inputs, INPUT_TILE)),
                false => (constants.cuda_cores, inputs),
            };
            let tiles = pixels * groups * round_up(outputs, OUTPUT_TILE) + self.idle_outputs(flops);
            let compute = self.tiled(tiles, inputs * taps, flops);
            // With one tap it is a matrix product in either layout.
            let is_transposed = flops.on_tensor_cores && !convolution.is_channels_last && taps > 1.0;
            let transposes = if is_transposed { 2.0 * copy * constants.transpose } else { 0.0 };
            let kernel = overlapped(compute / share, copy / constants.bandwidth, curve.overlap);
            (kernel + transposes, constants.gradient)
        };
        let (passes, slowdown) = match convolution.gradients {
            0 => (1.0, 1.0),
            gradients => (gradients.into(), gradient),
        };
        let seconds = passes * (curve.latency + forward * slowdown);
        let time = self.on_card(seconds, passes * 2.0 * pixels * weights / flops.peak, passes * bytes);
        KernelTime { spread: Spread::both_ways(time.spread.high * WIDER), ..time }
    }
}
