import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.LongStream;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQMessageProducer;
import org.apache.activemq.AsyncCallback;

/**
 * The load of {@code spanmq bench}, for ActiveMQ: {@code Load topic|queue PUBLISHER SUBSCRIBER...}.
 *
 * <p>It stays running, so that it is compiled as hot as its brokers. Each line on stdin, {@code SIZE
 * MILLISECONDS INFLIGHT}, starts a flat-out round, and is answered by a line of JSON. The rules
 * are those of cli/src/commands/bench/measure.rs.
 */
final class Load {
    private static final int LEAD_BYTES = 4 << 20;
    private static final long PATIENCE_NANOS = 5_000_000_000L;
    private static final long LINGER_MS = 200;
    private static final int STAMP_BYTES = 16;

    private final boolean isQueue;
    private final Session session;
    private final ActiveMQMessageProducer producer;
    private final List<Tally> tallies = new ArrayList<>();
    private int round;

    private Load(boolean isQueue, String publisher, List<String> subscribers) throws JMSException {
        this.isQueue = isQueue;
        session = open(publisher);
        Destination destination =
                isQueue ? session.createQueue("bench") : session.createTopic("bench");
        producer = (ActiveMQMessageProducer) session.createProducer(destination);
        producer.setDeliveryMode(isQueue ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT);
        producer.setDisableMessageTimestamp(true);
        for (String address : subscribers) {
            Tally tally = new Tally();
            tallies.add(tally);
            open(address).createConsumer(destination).setMessageListener(tally::count);
        }
    }

    public static void main(String[] args) throws Exception {
        // ActiveMQ's threads would keep the process alive.
        Thread.currentThread().setUncaughtExceptionHandler((thread, cause) -> {
            cause.printStackTrace();
            System.exit(1);
        });
        List<String> subscribers = List.of(args).subList(2, args.length);
        Load load = new Load("queue".equals(args[0]), args[1], subscribers);
        load.reachAll();
        BufferedReader lines =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            int[] words = Arrays.stream(line.split(" ")).mapToInt(Integer::parseInt).toArray();
            System.out.println(load.run(words[0], words[1] * 1_000_000L, words[2]));
        }
        System.exit(0);
    }

    private Session open(String address) throws JMSException {
        ActiveMQConnectionFactory factory = new ActiveMQConnectionFactory("tcp://" + address);
        factory.setCopyMessageOnSend(false);
        factory.setAlwaysSessionAsync(false);
        factory.setWatchTopicAdvisories(false);
        // Both of these acknowledge in batches, as spanmq's client does.
        factory.setOptimizeAcknowledge(isQueue);
        int acknowledge = isQueue ? Session.AUTO_ACKNOWLEDGE : Session.DUPS_OK_ACKNOWLEDGE;
        factory.getPrefetchPolicy().setQueuePrefetch(1024);
        Connection connection = factory.createConnection();
        connection.start();
        return connection.createSession(false, acknowledge);
    }

    /** Demand spreads after a consumer is made. The tallies count none of these probes. */
    private void reachAll() throws JMSException, InterruptedException {
        for (int tries = 0; !tallies.stream().allMatch(tally -> tally.hasHeard); tries++) {
            if (tries == 1200) {
                throw new IllegalStateException("no message got through");
            }
            producer.send(session.createBytesMessage());
            Thread.sleep(50);
        }
    }

    private String run(int size, long duration, int inflight) throws Exception {
        round++;
        tallies.forEach(tally -> tally.begin(round));
        Window window = new Window(inflight);
        long start = System.nanoTime();
        int number = 0;
        while (System.nanoTime() - start < duration) {
            if (number - slowest() >= LEAD_BYTES / size) {
                LockSupport.parkNanos(100_000);
                continue;
            }
            long sent = System.nanoTime();
            BytesMessage message = session.createBytesMessage();
            message.writeBytes(
                    ByteBuffer.allocate(size).putInt(round).putInt(number++).putLong(sent).array());
            if (isQueue) {
                window.enter();
                producer.send(message, window);
            } else {
                producer.send(message);
            }
        }
        window.drain();
        return report(start, number);
    }

    private int slowest() {
        return tallies.stream().mapToInt(tally -> tally.distinct).min().orElseThrow();
    }

    private String report(long start, int published) throws InterruptedException {
        long ended = System.nanoTime();
        while (slowest() < published
                && System.nanoTime() - Math.max(ended, lastArrival()) < PATIENCE_NANOS) {
            Thread.sleep(5);
        }
        Thread.sleep(LINGER_MS);
        long[] micros = tallies.stream().flatMapToLong(Tally::takeMicros).sorted().toArray();
        return String.format(
                "{\"rate\":%d,\"p50Us\":%d,\"p99Us\":%d,\"lost\":%d,\"duplicates\":%d,\"published\":%d}",
                Math.round(published * 1e9 / (lastArrival() - start)),
                micros[micros.length / 2],
                micros[(int) (micros.length * 0.99)],
                tallies.stream().mapToInt(tally -> published - tally.distinct).sum(),
                tallies.stream().mapToInt(tally -> tally.duplicates).sum(),
                published);
    }

    private long lastArrival() {
        return tallies.stream().mapToLong(tally -> tally.lastArrival).max().orElseThrow();
    }

    /** The persistent messages that are not confirmed yet. */
    private static final class Window implements AsyncCallback {
        private final int size;
        private final Semaphore room;
        private final AtomicReference<JMSException> failure = new AtomicReference<>();

        Window(int size) {
            this.size = size;
            room = new Semaphore(size);
        }

        void enter() throws InterruptedException {
            room.acquire();
        }

        void drain() throws InterruptedException, JMSException {
            room.acquire(size);
            if (failure.get() != null) {
                throw failure.get();
            }
        }

        @Override
        public void onSuccess() {
            room.release();
        }

        @Override
        public void onException(JMSException cause) {
            failure.set(cause);
            room.release();
        }
    }

    /** What one consumer has seen in this round. */
    private static final class Tally {
        volatile boolean hasHeard;
        volatile int distinct;
        volatile int duplicates;
        volatile long lastArrival;
        private int round;
        private final BitSet seen = new BitSet();
        private LongStream.Builder micros = LongStream.builder();

        synchronized void begin(int next) {
            round = next;
            distinct = 0;
            duplicates = 0;
            seen.clear();
        }

        synchronized LongStream takeMicros() {
            LongStream taken = micros.build();
            micros = LongStream.builder();
            return taken;
        }

        synchronized void count(Message message) {
            hasHeard = true;
            ByteBuffer stamp = ByteBuffer.allocate(STAMP_BYTES);
            try {
                int read = ((BytesMessage) message).readBytes(stamp.array());
                if (read < STAMP_BYTES || stamp.getInt() != round) {
                    return;
                }
            } catch (JMSException cause) {
                throw new IllegalStateException(cause);
            }
            int number = stamp.getInt();
            if (seen.get(number)) {
                duplicates++;
                return;
            }
            seen.set(number);
            lastArrival = System.nanoTime();
            micros.add((lastArrival - stamp.getLong()) / 1000);
            distinct++;
        }
    }
}
