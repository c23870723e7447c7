name: vramscope
description: Compare a PyTorch program's GPU memory before and after a pull request, with no GPU
branding: { icon: cpu, color: green }

inputs:
  command:
    description: The program, such as `python train.py`, or a notebook's path. Its packages and vramscope must be installed.
    required: true
  gpu:
    description: The virtual card, such as `a100-80gb`
    required: true
  budget:
    description: The most that the allocated peak may grow, such as `10%` or `500MiB`
    default: 5%
  flags:
    description: More flags of `vramscope gate`
    default: --steps 3
  base:
    description: The commit to compare with
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}

runs:
  using: composite
  steps:
    - shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        GPU: ${{ inputs.gpu }}
        BUDGET: ${{ inputs.budget }}
        FLAGS: ${{ inputs.flags }}
        BASE: ${{ inputs.base }}
      run: |
        if [[ $BASE =~ ^0*$ ]]; then
          echo "::error::This event has no commit to compare with. Set the input 'base'."
          exit 1
        fi
        if ! git cat-file -e "$BASE" 2>/dev/null; then
          git fetch --quiet --depth=1 origin -- "$BASE"
          BASE=$(git rev-parse FETCH_HEAD)
        fi
        command=(bash -c "$COMMAND")
        [[ $COMMAND != *.ipynb ]] || command=("$COMMAND")
        read -ra flags <<<"$FLAGS"
        vramscope gate "$BASE" --gpu "$GPU" --budget "$BUDGET" --markdown "$GITHUB_STEP_SUMMARY" "${flags[@]}" \
          -- "${command[@]}"
